import pytest

from ec2e.protocol.s3_urls import Grant
from ec2e.settings.s3_syntax import s3_grants


@pytest.mark.parametrize(
    "text",
    [
        "alice bob read s3://data/a/",
        '"alice, bob READ S3://data/a"',
        "alice,bob: read s3://data/a/*;",
        "\n alice bob  read  's3://data/a'\r\n",
    ],
)
def test_a_grant_is_read_as_people_type_it(text):
    assert s3_grants(text) == (Grant(("alice", "bob"), False, "data", "a/"),)


@pytest.mark.parametrize(
    "text",
    [
        "alice s3://data",
        "read s3://data",
        "alice read data/a",
        "alice read s3://data/a*b",
        "* write s3://data/{owner}x",
        "alice read s3://data/a, bob write s3://data/b",
        "alice read s3://data/a bob write s3://data/b",
    ],
)
def test_a_grant_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match=r"s3://"):
        s3_grants(text)
