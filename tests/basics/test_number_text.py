import pytest

from marin.basics.formatting import short_count
from marin.basics.number_text import parse_quantity


@pytest.mark.parametrize(
    "text",
    ["1600000", "1.6M", "1,6 m", "1600k", "1.6e6", "1,6E+06", "1,600,000", "1.600.000", "1,600,000.0", "1.600.000,00"]
    + [f"1{gap}600{gap}000" for gap in " _'\u00a0\u202f"]
    + ["16,00,000", "+0.0016B"],
)
def test_spellings_of_one_number(text):
    assert parse_quantity(text, None) == 1_600_000


def test_one_mark_before_three_digits_follows_the_decimal_mark():
    assert (parse_quantity("1,600M", "."), parse_quantity("1,600M", ",")) == (1.6e9, 1.6e6)
    with pytest.raises(ValueError, match=r"could mean 1600 or 1\.6"):
        parse_quantity("1.600M", None)


@pytest.mark.parametrize("text", ["", "-3", "nan", "inf", "1e999", "1.6X", "1,6,0", "1.2.3", "12 34", "3%", "."])
def test_what_is_not_a_number_is_refused(text):
    with pytest.raises(ValueError, match=r"not a number|too large|odd places"):
        parse_quantity(text)


def test_short_counts_round_into_the_next_unit():
    assert [short_count(value) for value in (950, 60_555_264, 999_900_000, 18.75e12)] == ["950", "60.6M", "1B", "18.8T"]
