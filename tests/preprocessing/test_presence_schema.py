"""Identifiers and withheld text are missing where they are missing in the real table."""

import numpy as np
import pandas as pd
import pytest

from scoehr import ScoehrError, Synthesizer
from tiny import TINY

ROW_COUNT = 900


def fit_model(frame, schema=None):
    return Synthesizer(TINY, quiet=True).fit(frame, schema)


@pytest.fixture(scope="module")
def admissions():
    rng = np.random.default_rng(0)
    in_icu = rng.random(ROW_COUNT) < 0.3
    stay_ids = pd.Series(300_000 + rng.permutation(ROW_COUNT))
    emails = pd.Series([f"person{row}@example.org" for row in range(ROW_COUNT)])
    return pd.DataFrame(
        {
            "patient_id": np.arange(ROW_COUNT) + 1,
            "icu": in_icu.astype(int),
            "icustay_id": stay_ids.astype("Int64").where(in_icu),
            "icu_days": pd.Series(rng.gamma(2, 2, ROW_COUNT).round(1)).where(in_icu),
            "claim_id": (stay_ids + 400_000).astype(str).where(rng.random(ROW_COUNT) < 0.5, "NA"),
            "email": emails.where(rng.random(ROW_COUNT) < 0.1, ""),
            "age": rng.integers(20, 90, ROW_COUNT),
        }
    )


@pytest.fixture(scope="module")
def model(admissions):
    return fit_model(admissions)


def test_identifier_presence_agrees_with_other_columns(model, admissions):
    synthetic = model.sample(3000, seed=0)
    is_present = synthetic.icustay_id.notna()
    assert is_present.mean() == pytest.approx(admissions.icu.mean(), abs=0.04)
    assert is_present.equals(synthetic.icu == 1)
    assert is_present.equals(synthetic.icu_days.notna())
    assert synthetic.icustay_id.dropna().is_unique
    assert not synthetic.icustay_id.dropna().isin(admissions.icustay_id).any()
    assert synthetic.dtypes.equals(admissions.dtypes)


def test_missing_labels_keep_text_and_frequency(model):
    synthetic = model.sample(3000, seed=0)
    assert (synthetic.claim_id == "NA").mean() == pytest.approx(0.5, abs=0.05)
    assert synthetic.claim_id[synthetic.claim_id != "NA"].str.isdigit().all()
    assert set(synthetic.email) == {"", "(withheld)"}
    assert (synthetic.email == "").mean() == pytest.approx(0.9, abs=0.03)


def test_saved_model_omits_values_and_restores_schema(model, admissions, tmp_path):
    model.save(tmp_path / "model")
    assert "example.org" not in (tmp_path / "model" / "model.json").read_text()
    loaded = Synthesizer.load(tmp_path / "model", quiet=True)
    assert list(loaded.schema.unmodeled_columns) == ["patient_id", "icustay_id", "claim_id", "email"]
    pd.testing.assert_frame_equal(loaded.sample(50, seed=0), model.sample(50, seed=0))
    pd.testing.assert_frame_equal(fit_model(admissions, loaded.schema).sample(50, seed=0), model.sample(50, seed=0))


def test_presence_can_be_a_condition(model):
    assert (model.sample(50, where=["icustay_id is not missing"], seed=0).icu == 1).all()


def test_given_rows_get_consistent_identifiers(model, admissions):
    for partial_frame in (admissions[["icu"]], admissions[["icu"]].assign(icustay_id=np.nan)):
        assert model.sample(given=partial_frame, seed=0).icustay_id.notna().equals(admissions.icu == 1)
    completed = model.sample(given=admissions[["icustay_id"]], seed=0)
    assert completed.icustay_id.equals(admissions.icustay_id)
    assert completed.icu.equals(admissions.icu)


def test_imputation_leaves_identifiers_unchanged(model, admissions):
    imputed = model.impute(admissions.assign(age=admissions.age.where(admissions.index % 3 > 0)), seed=0)
    names = ["icustay_id", "claim_id", "email"]
    pd.testing.assert_frame_equal(imputed[names], admissions[names])
    assert imputed.age.notna().all()
    with pytest.raises(ScoehrError, match="cannot be imputed"):
        model.impute(admissions, columns=["icustay_id"])


def test_patient_level_identifiers_are_constant_per_patient():
    rng = np.random.default_rng(0)
    patient_indices = np.repeat(np.arange(200), 4)
    frame = pd.DataFrame(
        {
            "patient_id": patient_indices + 1,
            "member_id": pd.Series(500_000 + 7 * patient_indices).where(patient_indices % 2 == 0),
            "mrn": pd.Series(700_000 + 3 * patient_indices).where(rng.random(800) < 0.7),
            "icustay_id": pd.Series(900_000 + np.arange(800)).where(rng.random(800) < 0.4),
            "pulse": rng.normal(80, 9, 800).round(1),
        }
    )
    synthetic = fit_model(frame, {"patient_key": "patient_id"}).sample(patients=500, seed=0)
    patients = synthetic.groupby("patient_id")
    assert (patients.member_id.nunique(dropna=False) == 1).all()
    assert patients.mrn.nunique().max() == 1
    assert synthetic.icustay_id.dropna().is_unique
    assert synthetic.isna().mean().to_dict() == pytest.approx(frame.isna().mean().to_dict(), abs=0.07)


def test_streaming_preserves_missing_identifiers(admissions, tmp_path, monkeypatch):
    monkeypatch.setattr("scoehr.io.partitions.STREAMING_ROW_THRESHOLD", 100)
    admissions.to_parquet(tmp_path / "admissions.parquet")
    model = Synthesizer(TINY, quiet=True, max_cells_in_memory=4000).fit(tmp_path / "admissions.parquet")
    assert "streamed" in model.artifact.metadata.notes[0]
    synthetic = model.sample(1000, seed=0)
    assert synthetic.icustay_id.notna().equals(synthetic.icu == 1)
    assert synthetic.icu.mean() == pytest.approx(admissions.icu.mean(), abs=0.06)


def test_missing_labels_are_not_reused_identifiers(admissions, scoehr, tmp_path):
    admissions.to_csv(tmp_path / "admissions.csv", index=False)
    (tmp_path / "config.yaml").write_text(Synthesizer(TINY).config.to_yaml(exclude_unset=True))
    outcome = scoehr(
        "run", tmp_path / "admissions.csv", "--config", tmp_path / "config.yaml", "--out", tmp_path / "out"
    )
    assert outcome.code == 0
    synthetic = pd.read_csv(tmp_path / "out" / "release" / "synthetic.csv")
    assert synthetic.icustay_id.notna().equals(synthetic.icu == 1)
