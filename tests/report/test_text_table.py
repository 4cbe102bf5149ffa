"""Terminal tables keep user text literal and complete."""

import pytest

from scoehr.report.text_table import format_text_table


def test_columns_are_aligned_by_display_width():
    table = format_text_table(["Column", "Rows"], [["年齢", "5"], ["sex", "1,200"]], {"Rows"})
    assert table.splitlines() == ["Column   Rows", "年齢        5", "sex     1,200"]


@pytest.mark.parametrize("text", ["[bold]dose[/bold]", "[/]", ":pill:", "a\\[b]", "word " * 400 + "end"])
@pytest.mark.parametrize("terminal", ["dumb", "xterm"])
def test_text_is_literal_in_any_environment(monkeypatch, text, terminal):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal}.items():
        monkeypatch.setenv(name, value)
    assert format_text_table([text], [[text]]).splitlines() == [text, text]


def test_control_characters_are_escaped():
    assert format_text_table(["Column"], [["a\nb\x1b[0m"]]).splitlines() == ["Column", r"'a\nb\x1b[0m'"]


def test_max_width_wraps_without_truncation():
    table = format_text_table(["Column", "Kind"], [["x" * 100, "category"]], max_width=40)
    assert max(map(len, table.splitlines())) <= 40
    assert table.count("x") == 100
    assert "category" in table
