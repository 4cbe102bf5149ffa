"""Tests of the formula language: its syntax, its functions and its errors."""

import numpy as np
import pandas as pd
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.dataframes import convert_frame_to_arrow
from scoehr.schema.column_types import CategoryType, ContinuousType, DateType, FlagType
from scoehr.schema.constraints import ExpressionConstraint, ParsedTable
from scoehr.schema.constraints.formulas.evaluation import FormulaEvaluator
from scoehr.schema.constraints.formulas.syntax import format_formula, parse_formula
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema

FRAME = pd.DataFrame(
    {
        "x": [2, 9, None],
        "body weight": [70.5, 80, 90],
        "d.time": [1, 0, 4],
        "µg": [1, 2, 3],
        "arm": ["low", "high", None],
        "died": ["yes", "no", "no"],
        "day": pd.to_datetime(["2020-02-29", "2021-12-31", None]).date,
    }
)
COLUMN_TYPES = dict.fromkeys(FRAME, ContinuousType()) | {
    "arm": CategoryType(),
    "died": FlagType(),
    "day": DateType(unit="day"),
}

FORMULA_RESULTS = [
    ("1 + 2 * x ^ 2", [9, 163, None]),
    ("-x ** 2 - (1 - x)", [-3, -73, None]),
    ("(-2) ^ 2 + x % 4", [6, 5, None]),
    ("`body weight` / d.time", [70.5, None, 22.5]),
    ("µg * 1e1", [10, 20, 30]),
    ("sqrt(max(x, 4)) + abs(-1) + log10(100) + min(x, 0)", [5, 6, None]),
    ("round(`body weight`) + floor(0.3 / 0.1)", [74, 83, 93]),
    ("1 < x <= 2", [1, 0, None]),
    ("x > 5 or µg == 3", [0, 1, 1]),
    ("x > 5 and not died", [0, 1, None]),
    ('if(arm == "low", 10, arm in ["high", "top"], 20)', [10, 20, None]),
    ("if(died, x)", [2, None, None]),
    ("if(died == 1, 'dead', 'alive')", ["dead", "alive", "alive"]),
    ("coalesce(x, 0) + is_missing(arm)", [2, 9, 1]),
    ('concat(upper(arm), " ^ ", pad(x, 2), "/", fixed(`body weight`, 1))', ["LOW ^ 02/70.5", "HIGH ^ 09/80.0", None]),
    ("year(day) + month(day) / 100 + quarter(day)", [2021.02, 2025.12, None]),
    ("day - date(2020, 1, 1)", [59, 730, None]),
    ("is_date(2021, x, 29)", [0, 1, None]),
]


def evaluate_formula(formula):
    table = convert_frame_to_arrow(FRAME)
    columns = {name: kind.parse_column(table[name]) for name, kind in COLUMN_TYPES.items()}
    results = FormulaEvaluator(ParsedTable(columns, COLUMN_TYPES)).evaluate_node(parse_formula(formula))
    return [None if pd.isna(result) else result for result in results]


@pytest.mark.parametrize(("formula", "expected"), FORMULA_RESULTS)
def test_formula_result_survives_formatting(formula, expected):
    assert evaluate_formula(formula) == pytest.approx(expected)
    assert evaluate_formula(format_formula(parse_formula(formula))) == pytest.approx(expected)


def test_deeply_nested_branches_and_comparisons_are_evaluated():
    branches = "".join(f'if(x < {bound}, "below {bound}", ' for bound in range(60)) + '"high"' + ")" * 60
    assert evaluate_formula(branches) == ["below 3", "below 10", None]
    assert evaluate_formula("(" * 60 + "x - 1" + " == 1)" * 60) == [1, 0, None]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("a +", "syntax error"),
        ("body weight * 2", "backticks"),
        ("if(a = 1, 2, 3)", "equality is `==`"),
        ("a; b", "unexpected character at position 2"),
        ("a[0]", "unsupported construct"),
        ("(a, b)", "unsupported construct"),
        ("open(a)", "function 'open' is unknown"),
        ("sqrt(a, b)", "argument count of `sqrt` is 2, and must be 1"),
        ("a + 'text'", "text where a number is required"),
        ("a * absent", "absent"),
        ("a * total", "names a column twice"),
        ("1e999 * a", "too large"),
        ("a" + " + a" * 200, "more than 100 levels"),
        ("(" * 500 + "a" + ")" * 500, "syntax error"),
        ("(" * 40 + "a" + " in [1, 2, 3])" * 40, "expands to more than"),
        ("if(a < -100, b)", "applies to no row"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_formula_raises_with_cause(formula, message):
    table = convert_frame_to_arrow(
        pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), columns=["a", "b", "total"])
    )
    schema_yaml = f'rules: [{{rule: formula, column: total, formula: "{formula}"}}]'
    with pytest.raises(ScoehrError, match=message):
        infer_schema(table, Schema.from_yaml(schema_yaml, "schema.yaml"))


@pytest.mark.parametrize(
    ("rare_value", "expected_formula"),
    [
        ("low", 'if(x < 2, "mid", "high")'),
        ("mid", 'if(x < 1, "low", "high")'),
        ("high", 'if(x < 1, "low", "mid")'),
    ],
)
def test_rare_branch_is_dropped(rare_value, expected_formula):
    constraint = ExpressionConstraint(column="band", formula='if(x < 1, "low", x < 2, "mid", "high")')
    assert constraint.drop_rare_values(lambda name, value: value != rare_value).formula == expected_formula


def test_comparison_with_rare_value_is_not_stored():
    constraint = ExpressionConstraint(column="dose", formula="2 * weight", when='site in ["A", "B"]')
    assert constraint.drop_rare_values(lambda name, value: value != "B").when == 'site == "A" or 0'
