import pytest

from scoehr.common.formatting import format_name_list


@pytest.mark.parametrize(
    ("names", "expected_quoted", "expected_prose"),
    [
        ("", "", ""),
        ("a", "'a'", "a"),
        ("abc", "'a', 'b', 'c'", "a, b and c"),
        ("abcde", "'a', 'b', 'c' and 2 more", "a, b and 3 more"),
    ],
)
def test_name_list_is_abbreviated_above_max_count(names, expected_quoted, expected_prose):
    assert format_name_list(list(names), 3) == expected_quoted
    assert format_name_list(list(names), 3, as_prose=True) == expected_prose
