"""Rules that involve a child's times or items. They must hold for any weights, so the models are tiny."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.common.parsed_column import RARE_LABEL
from scoehr.config.root import Config
from scoehr.preprocessing.database import prepare_database
from scoehr.training.calibration import pipeline
from tiny import TINY

PATIENTS = pd.DataFrame({"patient_id": 4000 + 7 * np.arange(200), "age": 20 + np.arange(200) % 60})
ROWS_PER_PATIENT = 4


@pytest.fixture(autouse=True)
def skip_calibration(monkeypatch):
    monkeypatch.setattr(pipeline, "CALIBRATION_STEPS", ())


def create_rows(rng):
    """Return rows whose first `day` is 0 for each patient."""
    gaps = rng.integers(1, 50, (len(PATIENTS), ROWS_PER_PATIENT))
    gaps[:, 0] = 0
    return pd.DataFrame(
        {"patient_id": PATIENTS["patient_id"].repeat(ROWS_PER_PATIENT).to_numpy(), "day": gaps.cumsum(1).ravel()}
    )


def sample_rows(rows, **table_schema):
    model = Synthesizer(TINY, quiet=True).fit({"patients": PATIENTS, "rows": rows}, {"tables": {"rows": table_schema}})
    output = model.sample(patients=200, seed=1)["rows"]
    assert len(output) >= 0.95 * len(rows)
    return model, output


def test_formulas_of_the_time_are_computed():
    rng = np.random.default_rng(0)
    rows = create_rows(rng)
    days = rows.pop("day") + rng.integers(3000, size=len(PATIENTS)).repeat(ROWS_PER_PATIENT)
    rows["start_date"] = pd.Timestamp("2010-01-01") + pd.to_timedelta(days, "D")
    rows["days_supply"] = rng.integers(1, 90, len(rows))
    rows["end_date"] = rows["start_date"] + pd.to_timedelta(rows["days_supply"], "D")
    rules = [{"rule": "elapsed", "column": "days_supply", "start": "start_date", "end": "end_date"}]
    model, output = sample_rows(rows, rules=rules, find_rules=False)
    assert (output["end_date"] - output["start_date"]).dt.days.equals(output["days_supply"])
    assert [rule.rule for rule in model.database_schema.tables["rows"].rules] == ["elapsed"]


def test_forbidden_combination_with_the_time_is_resampled_and_stores_no_rare_value():
    rng = np.random.default_rng(0)
    rows = create_rows(rng)
    rows["event"] = np.where(rows["day"] == 0, "entry", rng.choice(["entry", "stroke", "diabetes"], len(rows)))
    rows.loc[1, "event"] = "kuru"
    rules = [{"rule": "never", "values": {"day": [0], "event": ["stroke", "diabetes", "kuru"]}}]
    model, output = sample_rows(rows, rules=rules)
    assert set(output["event"][output["day"] == 0]) <= {"entry", RARE_LABEL}
    assert (output["day"] == 0).sum() > 150
    assert "kuru" not in model.database_artifact.metadata.model_dump_json()


def test_rule_on_the_item_of_a_long_table_holds():
    rng = np.random.default_rng(0)
    rows = create_rows(rng)
    rows["test"] = np.where(rows["day"] == 0, "sodium", rng.choice(["sodium", "glucose", "urea"], len(rows)))
    rows["value"] = (rows["test"].map({"sodium": 140, "glucose": 30, "urea": 5}) * rng.gamma(99, 0.01, 800)).round(1)
    rules = [{"rule": "never", "values": {"day": [0], "test": ["urea"]}}]
    _, output = sample_rows(rows, rules=rules, long={"item": "test", "values": ["value"]})
    assert "urea" in set(output["test"]) - set(output["test"][output["day"] == 0])


def test_rule_that_cannot_be_enforced_is_not_in_the_schema():
    rows = create_rows(np.random.default_rng(0))
    rows["phase"] = np.where(rows["day"] < 40, "early", "late")
    schema = {"tables": {"rows": {"rules": [{"rule": "determined", "column": "phase", "by": "day"}]}}}
    database = prepare_database({"patients": PATIENTS, "rows": rows}, schema, Config())
    assert database.schema.tables["rows"].rules == []
    assert "the 'determined' rule on 'phase', 'day' is not enforced" in database.notes[-1]
