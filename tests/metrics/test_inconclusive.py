"""A privacy test does not pass if its columns are incomparable, it cannot run, or it is underpowered."""

import numpy as np
import pandas as pd
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.evaluation import evaluate
from scoehr.metrics.privacy import attacks
from scoehr.metrics.privacy.hypothesis_tests import AttackResult

COHORT = simulate_emergency_visits(1300)
TRAIN = COHORT[:500]
HOLDOUT = COHORT[500:800]
INDEPENDENT = COHORT[800:]
"""Other patients from the same distribution, which is what an ideal generator would produce."""
DATE_COLUMNS = ["arrived", "left"]
CONVERSIONS = {
    "YYYYMMDD": (DATE_COLUMNS, lambda column: pd.to_datetime(column).dt.strftime("%Y%m%d")),
    "Unix seconds": (DATE_COLUMNS, lambda column: pd.to_datetime(column).astype("datetime64[s]").astype("int64")),
    "renamed categories": (["sex", "complaint"], lambda column: column + "_level"),
    "units": (["age", "systolic", "heart_rate"], lambda column: column * 12),
}


def convert_columns(frame, conversion):
    column_names, convert_values = CONVERSIONS[conversion]
    converted_columns = {name: convert_values(frame[name]) for name in column_names}
    return frame.assign(**converted_columns).drop(columns="patient_id")


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_copy_in_another_representation_is_flagged(conversion):
    result = evaluate(convert_columns(TRAIN, conversion), train=TRAIN, holdout=HOLDOUT)
    assert result.metrics["privacy"]["tests"]["unique_copies"]["status"] == "flagged"
    assert set(result.metrics["privacy"]["untested_columns"]) == set(CONVERSIONS[conversion][0])


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_unflagged_table_in_another_representation_is_rejected(conversion):
    with pytest.raises(ScoehrError, match=repr(CONVERSIONS[conversion][0][0])):
        evaluate(convert_columns(INDEPENDENT, conversion), train=TRAIN, holdout=HOLDOUT)


@pytest.mark.parametrize(
    "synthetic",
    [INDEPENDENT.assign(systolic=INDEPENDENT["systolic"] + 16), INDEPENDENT.rename(columns={"systolic": "sbp"})],
    ids=["shifted", "renamed"],
)
def test_shifted_or_renamed_column_is_inconclusive(synthetic):
    result = evaluate(synthetic, train=TRAIN, holdout=HOLDOUT)
    assert (result.privacy_status, result.privacy_flagged) == ("inconclusive", None)
    assert "'systolic' could not be compared" in result.verdict


def test_unreadable_type_error_names_column():
    with pytest.raises(ScoehrError, match="'age' has type list"):
        evaluate(INDEPENDENT.assign(age=[[1]] * len(INDEPENDENT)), train=TRAIN, holdout=HOLDOUT)


def evaluate_identifiers(real_identifiers, synthetic_identifiers):
    train = TRAIN.assign(token=real_identifiers[:500])
    holdout = HOLDOUT.assign(token=real_identifiers[500:800])
    schema = {"patient_key": None, "columns": {"token": {"kind": "text"}}}
    return evaluate(INDEPENDENT.assign(token=synthetic_identifiers[:500]), train=train, holdout=holdout, schema=schema)


@pytest.mark.parametrize(
    ("encode_real", "encode_synthetic"),
    [
        (lambda number: b"\xff" + str(number).encode(),) * 2,
        (lambda number: f"MRN{number}", lambda number: f"mrn{number} ".encode()),
        (lambda number: f"00{number}", float),
    ],
    ids=["binary", "text as bytes", "text as floats"],
)
def test_copied_identifiers_are_flagged_in_any_type(encode_real, encode_synthetic):
    numbers = range(10**12, 10**12 + 800)
    result = evaluate_identifiers(list(map(encode_real, numbers)), list(map(encode_synthetic, numbers)))
    assert result.metrics["privacy"]["tests"]["reused_identifiers"]["status"] == "flagged"


def test_unsupported_identifier_type_is_reported_untested():
    identifiers = [[number] for number in range(800)]
    result = evaluate_identifiers(identifiers, identifiers)
    assert result.privacy_status == "inconclusive"
    assert result.metrics["privacy"]["untested_columns"] == ["token"]
    assert "present, and not compared with the real values" in result.render_report()


def test_large_nonsignificant_effect_is_inconclusive(monkeypatch):
    stub_test = attacks.PrivacyTest("membership (AUC)", lambda *_: AttackResult(0.56, 0.5, -0.01, 0.13, 0.02), 0.05)
    monkeypatch.setitem(attacks.PRIVACY_TESTS, "membership_auc", stub_test)
    result = evaluate(INDEPENDENT, train=TRAIN, holdout=HOLDOUT)
    assert result.metrics["privacy"]["tests"]["membership_auc"]["status"] == "inconclusive"
    assert result.privacy_flagged is None
    assert result.format_summary().splitlines()[-1].startswith("Inconclusive")
    assert '<td class="attention">Inconclusive</td>' in result.render_report()
    assert "given in memory" in result.render_report()


def test_status_distinguishes_undefined_from_not_applicable():
    result = evaluate(INDEPENDENT[["age"]], train=TRAIN[["age"]], holdout=HOLDOUT[["age"]])
    tests = result.metrics["privacy"]["tests"]
    assert tests["attribute_inference"]["status"] == result.privacy_status == "inconclusive"
    assert tests["reused_identifiers"]["status"] == "not_applicable"


def test_checklist_recognizes_columns_by_type_and_values():
    rng = np.random.default_rng(0)
    cohort = COHORT[["arrived", "complaint"]].assign(
        d_birth=rng.integers(1930, 2000, len(COHORT)),
        naissance=COHORT["arrived"].str.replace("202", "196", n=1),
        redcap_data_access_group=rng.choice(["north", "south"], len(COHORT)),
        origin=rng.choice(["Mercy Hospital", "Lakeside Clinic"], len(COHORT)),
        sector=rng.choice(["SW1A 1AA", "M1 1AE"], len(COHORT)),
        operator=rng.choice(["Dr. John Smith", "Dr. Maria Garcia", "Dr. David Jones"], len(COHORT)),
    )
    schema = {"columns": {name: {"kind": "category"} for name in ("operator", "origin", "sector")}}
    result = evaluate(cohort[800:], train=cohort[:500], holdout=cohort[500:800], schema=schema, privacy_tests=False)
    columns_by_topic = {
        entry["topic"]: {name for finding in entry["findings"] for name in finding["columns"]}
        for entry in result.metrics["checklist"]
    }
    assert columns_by_topic["Birth dates"] == {"d_birth", "naissance"}
    assert columns_by_topic["Sites"] == {"redcap_data_access_group", "origin"}
    assert columns_by_topic["Postcodes and places"] == {"sector"}
    assert "operator" in columns_by_topic["Names, contact details and free text"]
    assert columns_by_topic["Other categories"] == {"complaint"}
