"""Tests that conditions, imputation, visit sequences and the report work with computed and restricted columns."""

import numpy as np
import pandas as pd
import pytest

import scoehr
from scoehr import Synthesizer
from tiny import TINY


@pytest.fixture(scope="module")
def trial_table():
    rng = np.random.default_rng(0)
    height = rng.normal(170, 10, 800).round()
    frame = pd.DataFrame({"height": height, "weight": (rng.normal(27, 5, 800) * (height / 100) ** 2).round(1)})
    frame["bmi"] = (frame.weight / (height / 100) ** 2).round(1)
    frame["age"] = rng.uniform(20, 90, 800).round(1)
    frame["band"] = np.where(frame.age >= 80, "old", "young")
    frame["arm"] = rng.choice(["placebo", "active"], 800)
    frame["dose"] = np.where(frame.arm == "placebo", 0, rng.uniform(10, 80, 800).round(1))
    frame["died"] = (rng.random(800) < 0.3).astype(int)
    frame["stay"] = rng.gamma(2, 8, 800).round() + 1
    frame["days"] = frame.stay + np.where(frame.died, 0, rng.gamma(1, 200, 800).round() + 1)
    return frame


@pytest.fixture(scope="module")
def trial_synthesizer(trial_table):
    return Synthesizer(TINY, quiet=True).fit(trial_table)


def compute_violation_fraction(frame):
    is_valid = (frame.bmi - frame.weight / (frame.height / 100) ** 2).abs() < 0.0501
    is_valid &= (frame.band == "old") == (frame.age >= 80)
    is_valid &= (frame.arm == "placebo") == (frame.dose == 0)
    is_valid &= (frame.died == 0) | (frame.days == frame.stay)
    return 1 - is_valid.mean()


@pytest.mark.parametrize(
    ("condition", "query"),
    [
        ("bmi>32", "bmi > 32"),
        ("band=old", "band == 'old'"),
        ("dose=0", "dose == 0"),
        ("dose<20", "dose < 20"),
        ("dose>60", "dose > 60"),
        ("days<10", "days < 10"),
    ],
)
def test_condition_on_constrained_column(trial_synthesizer, condition, query):
    synthetic = trial_synthesizer.sample(200, where=[condition], seed=1)
    assert len(synthetic.query(query)) == 200
    assert compute_violation_fraction(synthetic) == 0


@pytest.mark.parametrize(
    "columns", [["bmi"], ["bmi", "height"], ["bmi", "weight"], ["band"], ["dose"], ["died", "days"]]
)
def test_given_results_determine_their_inputs(trial_synthesizer, trial_table, columns):
    is_typical = trial_table[["height", "weight", "bmi", "stay"]].rank(pct=True).sub(0.5).abs().max(axis=1) < 0.45
    given = trial_table[is_typical][columns].head(200).reset_index(drop=True)
    synthetic = trial_synthesizer.sample(given=given, seed=1)
    assert (synthetic[columns] == given).all().all()
    assert compute_violation_fraction(synthetic) <= 0.01


def test_imputed_input_is_solved_from_result(trial_synthesizer, trial_table):
    rows = trial_table[trial_table.weight.between(60, 100)].head(100)
    imputed = trial_synthesizer.impute(rows.assign(weight=np.nan), seed=1)
    assert (imputed.weight - rows.weight).abs().max() < 0.3


def test_report_counts_violations(trial_table):
    synthetic = trial_table.iloc[:400].assign(bmi=trial_table.bmi.iloc[:400] + np.tile([0, 3], 200))
    metrics = scoehr.evaluate(synthetic, train=trial_table.iloc[400:700], holdout=trial_table.iloc[700:]).metrics
    worst = metrics["rules"][0]
    assert (worst["rule"], worst["synthetic"], worst["real"]) == ("bmi = 10000 * weight / height^2", 0.5, 0)


def test_formulas_hold_in_visit_sequences():
    rng = np.random.default_rng(0)
    height = np.repeat(rng.normal(170, 10, 250).round(), 3)
    arm = np.repeat(rng.choice(["placebo", "active"], 250), 3)
    frame = pd.DataFrame(
        {
            "patient_id": np.repeat(np.arange(250), 3),
            "height": height,
            "weight": (rng.normal(27, 5, 750) * (height / 100) ** 2).round(1),
            "arm": arm,
            "dose": np.where(arm == "placebo", 0, np.repeat(rng.uniform(10, 80, 250).round(1), 3)),
        }
    )
    frame["bmi"] = (frame.weight / (height / 100) ** 2).round(1)
    frame["obese"] = np.where(frame.bmi >= 30, "yes", "no")
    synthetic = Synthesizer(TINY, quiet=True).fit(frame).sample(patients=200, seed=1)
    assert (synthetic.bmi - synthetic.weight / (synthetic.height / 100) ** 2).abs().max() < 0.0501
    assert ((synthetic.obese == "yes") == (synthetic.bmi >= 30)).all()
    assert ((synthetic.arm == "placebo") == (synthetic.dose == 0)).all()
    assert synthetic.groupby("patient_id")[["height", "dose"]].nunique().max().max() == 1
    assert len(synthetic) > 2.5 * 200


def test_rules_hold_after_streaming(trial_table, tmp_path, monkeypatch):
    monkeypatch.setattr("scoehr.io.partitions.STREAMING_ROW_THRESHOLD", 0)
    for start in (0, 400):
        trial_table[start : start + 400].to_parquet(tmp_path / f"{start:03}.parquet", index=False)
    synthesizer = Synthesizer(TINY | {"max_cells_in_memory": 6000}, quiet=True).fit(tmp_path)
    assert compute_violation_fraction(synthesizer.sample(500, seed=1)) == 0
