import pytest

from ec2e.settings.tags import as_text, tags
from tests.simulation.world import configured


@pytest.mark.parametrize(
    "text",
    [
        'A=1 B="x y"',
        "A = 1, B = 'x y'",
        '"A=1" "B=x y"',
        "\"A=1 B='x y'\"",
        'A=1,B="x y",A=1,',
    ],
)
def test_tags_are_read_as_people_type_them(text):
    assert tags(text) == tags(as_text(tags(text))) == {"A": "1", "B": "x y"}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("Project=Big Science", "Science is not a tag"),
        ("A= B=2", "has no value"),
        ("A=1 a=2", "twice"),
        ("aws:x=1", "reserved"),
        ("ec2e:broker=other", "reserved"),
        ("A=1;B=2", "allows only"),
        ('A="1', "quotation"),
    ],
)
def test_a_doubtful_tag_is_refused(text, why):
    with pytest.raises(ValueError, match=why):
        tags(text)


def test_a_routes_tags_are_added_to_the_sites():
    site = configured(TAGS="A=1 B=2", ROUTE_EC2_TAGS="B=3 C=4")
    assert (site.tags, site.routes["ec2"].tags) == ({"A": "1", "B": "2"}, {"A": "1", "B": "3", "C": "4"})
