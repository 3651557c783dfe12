"""What counts as a model's answer, and when it is the right one."""

import pytest

from marin.data.tasks.answers import boxed, final_number, same_number, same_text


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She has 3 + 4 = 7 apples.", "7"),
        ("It costs $1,234.50.", "1234.50"),
        ("2 * 9 = <<2*9=18>>18\n#### 18\n\nQuestion: Tom has 5", "18"),
        ("#### Step 1\n#### 2. Add them\nThat gives 12", "12"),
        ("so \\boxed{1{,}000} after 3 steps", "1000"),
        ("\\boxed{-\\frac{3}{4}}", "-3/4"),
        ("x = -5", "-5"),
        ("a loss of \u2212$20", "-20"),
        ("pages 10-15", "15"),
        ("1,2,3", "3"),
        ("about .5", ".5"),
        ("wait...5", "5"),
        ("答案是-42。", "-42"),
        ("I do not know.", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


def test_numbers_are_compared_by_their_exact_value():
    assert same_number("The answer is $1,000.00.", "5 * 200\n#### 1000")
    assert same_number("1/2", "0.5") and same_number("0.00001", "1e-05") and same_number("٤٢", "42")
    assert not same_number("18", "-18") and not same_number("180", "18") and not same_number("none", "none")
    assert not same_number("12345678901234567891", "12345678901234567890")
    assert not same_number("1 2 3 4 5", "3")  # listing numbers earns nothing
    assert not same_number("9" * 10_000, "9") and not same_number("1/0", "1")


def test_texts_are_compared_without_the_space_around_them():
    assert same_text(" Paris\n", "Paris") and same_text("cafe\u0301", "café")
    assert not same_text("paris", "Paris") and not same_text("Paris, I think", "Paris")


def test_a_box_may_hold_braces():
    assert boxed("\\boxed{1} or \\boxed{ \\frac{a}{b} \\} }.") == "\\frac{a}{b} \\}"
    assert boxed("\\boxed{\\frac{a}{b}") is None and boxed("no box}") is None
