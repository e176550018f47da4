"""Python's values, written as ClassAd text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ec2e.condor.ads import quote, unparse
from tests.unit.condor.samples import ad


@given(st.text("\"\\ a'é$("))
def test_a_quoted_string_reads_back_as_it_was(text):
    assert ad(Text=quote(text)).text("Text") == text


def test_a_line_break_cannot_be_quoted():
    with pytest.raises(ValueError, match="line break"):
        quote('a\nOwner = "root"')


def test_an_integer_is_written_as_one_that_an_ad_can_hold():
    assert ad(Count=unparse(2**63)).value("Count") == 2**63 - 1
