"""End-to-end tests of `scoehr run` on tables with names and identifiers."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

from scoehr import evaluate
from tiny import TINY

SURGEONS = ["Ewa Nowak", "Sean Murphy", "Luca Rossi", "Hans Becker"]


@pytest.fixture
def run_release(scoehr, tmp_path):
    def run_on_frame(frame, *options):
        frame.to_csv(tmp_path / "in.csv", index=False)
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(TINY))
        outcome = scoehr(
            "run", tmp_path / "in.csv", "--config", tmp_path / "config.yaml", "--out", tmp_path / "out", *options
        )
        assert outcome.code == 0, outcome.err
        return pd.read_csv(tmp_path / "out/release/synthetic.csv")

    return run_on_frame


def test_release_omits_identifiers_when_key_is_dropped(run_release, tmp_path):
    rng = np.random.default_rng(0)
    patient_ids = np.repeat(np.arange(150), rng.integers(1, 9, 150))
    frame = pd.DataFrame(
        {
            "patient_id": patient_ids + 1,
            "policy": [f"{index % 9}QX-{index % 7}Z{index:03}" for index in patient_ids],
            "status": rng.choice(["pos", "neg"], 150)[patient_ids],
            "operateur": rng.choice(SURGEONS, len(patient_ids)),
            "sbp": rng.normal(130, 15, len(patient_ids)).round(),
        }
    )
    synthetic = run_release(frame, "--drop", "patient_id")
    assert synthetic.groupby("policy")["status"].nunique().max() == 1
    assert set(synthetic["operateur"]) == {f"operateur 0{number}" for number in range(1, 5)}
    output_bytes = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert not [value for value in (*SURGEONS, *frame["policy"]) if value.encode() in output_bytes]
    assert "Pseudonymized names" in (tmp_path / "out/release/report.html").read_text()
    assert json.loads((tmp_path / "out/metrics.json").read_text())["disclosures"] == []


@pytest.mark.parametrize("sentinel", [0, -1])
def test_missing_identifier_sentinel_is_preserved(run_release, sentinel):
    rng = np.random.default_rng(0)
    in_icu = rng.random(600) < 0.3
    stay_ids = np.where(in_icu, 200_000 + rng.permutation(600), sentinel)
    frame = pd.DataFrame({"icustay_id": stay_ids, "icu": in_icu.astype(int), "age": rng.integers(20, 90, 600)})
    synthetic = run_release(frame)
    assert ((synthetic["icustay_id"] == sentinel) == (synthetic["icu"] == 0)).all()
    assert not synthetic.query("icu == 1")["icustay_id"].isin(stay_ids).any()


def test_release_applies_age_cap_and_date_precision(run_release, tmp_path):
    rng = np.random.default_rng(0)
    visit_dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1500, 600), "D")
    frame = pd.DataFrame(
        {"age": rng.integers(60, 104, 600), "seen": visit_dates, "sbp": rng.normal(130, 15, 600).round()}
    )
    synthetic = run_release(frame, "--age-cap", 90, "--date-precision", "month")
    assert synthetic["age"].max() == 90
    assert synthetic["seen"].str.endswith("-01").all()
    assert "generated on the real calendar, to the month" in (tmp_path / "out/release/report.html").read_text()


def test_evaluate_finds_real_identifiers_without_disjoint_holdout():
    rng = np.random.default_rng(0)
    real = pd.DataFrame(
        {"mrn": [f"QX-{number}" for number in rng.permutation(9000)[:100]], "age": rng.integers(20, 90, 100)}
    )
    synthetic = real.assign(age=rng.permutation(real["age"]))
    assert evaluate(synthetic, train=real, holdout=real).privacy_flagged
    assert not evaluate(synthetic.assign(mrn=range(100)), train=real[:70], holdout=real[70:]).privacy_flagged
