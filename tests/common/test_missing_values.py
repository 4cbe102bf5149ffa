"""Missing-value labels in conditions, imputation and constraints."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr import Synthesizer
from scoehr.schema.column_types import FlagType
from scoehr.schema.constraints import ParsedTable
from tiny import TINY

ROW_COUNT = 900


@pytest.fixture(scope="module")
def patients():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "smoker": rng.choice(["yes", "no", "unknown"], ROW_COUNT),
            "a1c_result": rng.choice(["None", "Norm", ">7", "#N/A"], ROW_COUNT),
            "age": rng.integers(20, 80, ROW_COUNT),
        }
    )


@pytest.fixture(scope="module")
def synthesizer(patients):
    return Synthesizer(quiet=True, **TINY).fit(patients)


@pytest.mark.parametrize(
    ("condition", "column", "expected"),
    [
        ("smoker=1", "smoker", {"yes"}),
        ("smoker=false", "smoker", {"no"}),
        ("smoker=unknown", "smoker", {"unknown"}),
        ("smoker is missing", "smoker", {"unknown"}),
        ("smoker is not missing", "smoker", {"yes", "no"}),
        ("a1c_result is missing", "a1c_result", {"#N/A"}),
    ],
)
def test_conditions_treat_unknown_as_missing(synthesizer, condition, column, expected):
    assert set(synthesizer.sample(60, where=condition, seed=0)[column]) == expected


def test_impute_fills_missing_labels_but_preserves_none(synthesizer, patients):
    imputed = synthesizer.impute(patients, seed=0)
    assert set(imputed.smoker) == {"yes", "no"}
    assert set(imputed.a1c_result) == {"None", "Norm", ">7"}
    is_recorded = patients.a1c_result != "#N/A"
    assert imputed.a1c_result[is_recorded].tolist() == patients.a1c_result[is_recorded].tolist()


def test_any_constraint_treats_unknown_as_false(fit_table):
    rng = np.random.default_rng(1)
    drugs = pd.DataFrame({name: rng.choice(["yes", "no", "unknown"], 2000, p=[0.2, 0.6, 0.2]) for name in "abc"})
    fitted = fit_table(drugs.assign(treated=np.where((drugs == "yes").any(axis=1), "yes", "no")))
    assert fitted.describe_constraints("any") == ["treated means any of a, b and c"]
    synthetic = fitted.sample_independent_rows()
    assert ((synthetic.treated == "yes") == (synthetic[["a", "b", "c"]] == "yes").any(axis=1)).all()


def test_unknown_is_truthy_without_unknown_is_missing():
    column = pa.chunked_array([["yes", "no", "unknown", "?"]])
    for column_type, expected in (
        (FlagType(), [1, 0, 1, np.nan]),
        (FlagType().infer_parameters(column), [1, 0, np.nan, np.nan]),
    ):
        table = ParsedTable({"smoker": column_type.parse_column(column)}, {"smoker": column_type})
        np.testing.assert_array_equal(table.get_numbers("smoker"), expected)
