"""Invariants of generated patients that hold regardless of model quality."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.common.errors import ScoehrError
from scoehr.common.seeding import SampleSeed
from scoehr.datasets.simulated import simulate_clinic_visits
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.rejection import RejectionStatistics
from scoehr.sampling.sequences import patient_sampler
from scoehr.sampling.sequences.patient_sequences import PatientSequences, select_within_row_limit
from tiny import TINY


def fit_synthesizer(frame, **config):
    return Synthesizer(TINY, quiet=True, **config).fit(frame)


def get_consecutive_visits(frame, patient_key="patient_id"):
    is_later_visit = frame[patient_key].duplicated()
    return frame.shift()[is_later_visit], frame[is_later_visit]


@pytest.fixture(scope="module")
def clinic_synthesizer():
    frame = simulate_clinic_visits(500)
    enrollment_dates = pd.to_datetime(frame.groupby("patient_id").admitted.transform("min")) - pd.to_timedelta(
        12_000 + frame.patient_id * 7919 % 15_000, "D"
    )
    extra_columns = {
        "encounter_id": 700_000 + np.arange(len(frame)),
        "mrn": frame.patient_id * 37,
        "enrolled": enrollment_dates.astype(str),
    }
    return fit_synthesizer(frame.assign(**extra_columns))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(patient_sampler, "CHUNK_ROW_COUNT", 400)


def test_visits_of_one_patient_are_consistent(clinic_synthesizer):
    synthetic = clinic_synthesizer.sample(800)
    previous_visits, next_visits = get_consecutive_visits(synthetic)
    assert len(next_visits) > 300
    for name in ("patient_id", "mrn", "sex", "enrolled"):
        assert (previous_visits[name] == next_visits[name]).all()
    assert (previous_visits.discharged <= next_visits.admitted).all() and (
        synthetic.admitted <= synthetic.discharged
    ).all()
    assert (previous_visits.age <= next_visits.age).all() and (previous_visits.stage <= next_visits.stage).all()
    assert (previous_visits.encounter_id < next_visits.encounter_id).all()
    assert (synthetic.outcome == "died").any() and not (previous_visits.outcome == "died").any()
    assert (
        synthetic.groupby("patient_id").size().max()
        <= clinic_synthesizer.artifact.metadata.codec.sequence_statistics.max_visit_count
    )


def test_chunks_have_exact_sizes_and_whole_patients(clinic_synthesizer):
    chunks = [chunk.to_pandas() for chunk in clinic_synthesizer.sample_chunks(801)]
    assert [len(chunk) for chunk in chunks] == [400, 400, 1]
    synthetic = pd.concat(chunks)
    assert (
        sum(chunk.patient_id.nunique() for chunk in chunks) == synthetic.patient_id.nunique() == synthetic.mrn.nunique()
    )
    assert synthetic.encounter_id.is_unique


def test_patient_count_and_first_visit_options(clinic_synthesizer, scoehr, tmp_path):
    clinic_synthesizer.save(tmp_path / "model")
    assert scoehr("sample", tmp_path / "model", "--patients", 450, "--out", tmp_path / "all.csv").code == 0
    synthetic = pd.read_csv(tmp_path / "all.csv")
    assert synthetic.patient_id.nunique() == 450 < len(synthetic) and synthetic.encounter_id.is_unique
    first_visits = clinic_synthesizer.sample(50, one_row_per_patient=True)
    assert len(first_visits) == first_visits.patient_id.nunique() == 50
    with pytest.raises(ScoehrError, match="not both"):
        clinic_synthesizer.sample(5, patients=5)


def test_condition_applies_only_to_first_visit(clinic_synthesizer):
    synthetic = clinic_synthesizer.sample(patients=100, where=["stage=1"])
    assert (synthetic.groupby("patient_id").stage.first() == 1).all() and (synthetic.stage > 1).any()


def test_row_limit_is_filled_by_swapping_patients():
    patients = PatientSequences.from_visits({}, np.array([2, 2, 4, 3]))
    assert patients.visit_counts[select_within_row_limit(patients.visit_counts, 5)].tolist() == [2, 3]


def test_rejection_statistics_exclude_surplus_patients(clinic_synthesizer, monkeypatch):
    reconstruct_columns = TableCodec.reconstruct_columns

    def reject_every_row(*arguments):
        columns, violation_mask = reconstruct_columns(*arguments)
        return columns, np.ones_like(violation_mask)

    monkeypatch.setattr(TableCodec, "reconstruct_columns", reject_every_row)
    sampler = patient_sampler.PatientSampler(clinic_synthesizer.artifact, 300, SampleSeed(0), "cpu")
    table, statistics = sampler.sample_chunk(0)
    assert statistics.resampled_row_count == statistics.invalid_row_count == len(table) == 300
    assert statistics.truncated_patient_count <= 300


def test_statistics_follow_selected_patients():
    patients = PatientSequences.from_visits({}, np.array([3, 2, 4]), [0, 0, 1, 2], incomplete_indices=[1])
    patients = patients.add_first_visit_statistics(RejectionStatistics(resampled_row_count=2, invalid_row_count=1))
    assert patients.rejection_statistics == RejectionStatistics(5, 1, 1)
    assert patients.select_patients(np.array([0])).rejection_statistics == RejectionStatistics(2, 0, 0)


def test_loaded_model_generates_identical_patients(clinic_synthesizer, tmp_path):
    clinic_synthesizer.save(tmp_path / "model")
    loaded = Synthesizer.load(tmp_path / "model", quiet=True)
    pd.testing.assert_frame_equal(loaded.sample(60, seed=0), clinic_synthesizer.sample(60, seed=0))


def simulate_redcap_export(patient_count=150):
    """Return records with a baseline event, up to three repeating-form rows, an optional month 6, and a month 12."""
    rng = np.random.default_rng(0)
    rows = []
    for record in range(1, patient_count + 1):
        site = {"record_id": record, "redcap_data_access_group": rng.choice(["north", "south", "west"])}
        rows.append(site | {"redcap_event_name": "baseline_arm_1", "sex": rng.choice(["F", "M"])})
        for instance in range(1, rng.integers(1, 5)):
            form = {"redcap_repeat_instrument": "drugs", "redcap_repeat_instance": instance}
            rows.append(site | form | {"redcap_event_name": "baseline_arm_1", "drug": rng.choice(["a", "b"])})
        for event in ["month_6_arm_1", "month_12_arm_1"][rng.integers(2) :]:
            rows.append(site | {"redcap_event_name": event, "weight": round(rng.normal(80, 9), 1)})
    return pd.DataFrame(rows)


def test_simulated_redcap_export_preserves_events_and_fields():
    real = simulate_redcap_export()
    synthetic = fit_synthesizer(real).sample(400)

    def get_event_transitions(frame):
        event = frame.redcap_event_name + frame.redcap_repeat_instance.fillna(0).astype(int).astype(str)
        return set(zip(event.groupby(frame.record_id).shift().fillna("start"), event, strict=True))

    assert get_event_transitions(synthetic) <= get_event_transitions(real)
    assert (
        set(synthetic.redcap_event_name) == set(real.redcap_event_name) and synthetic.redcap_repeat_instance.max() > 1
    )
    assert (synthetic.groupby("record_id").redcap_data_access_group.nunique() == 1).all()
    is_baseline = synthetic.redcap_event_name == "baseline_arm_1"
    is_form = synthetic.redcap_repeat_instrument.notna()
    for name, is_applicable in {"weight": ~is_baseline, "drug": is_form, "sex": is_baseline & ~is_form}.items():
        assert synthetic[name][is_applicable].notna().any() and synthetic[name][~is_applicable].isna().all()


def test_real_redcap_export_preserves_events(real_data):
    synthetic = fit_synthesizer(real_data / "formats" / "covican_redcap_data.csv").sample(300)
    baseline = "baseline_visit_arm_1"
    follow_up = "follow_up_visit_da_arm_1"
    assert set(synthetic.groupby("record_id").redcap_event_name.agg(tuple)) == {(baseline,), (baseline, follow_up)}
    assert synthetic[synthetic.redcap_event_name == follow_up].d_birth.isna().all()


def test_row_limit_never_truncates_patients(capsys):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"patient_id": np.repeat(np.arange(80), 3), "visit": [1, 2, 3] * 80, "x": rng.normal(size=240)}
    )
    synthesizer = Synthesizer(TINY).fit(frame)
    assert synthesizer.sample(20).visit.tolist() == [1, 2, 3] * 6
    assert "18 rows in total" in capsys.readouterr().err
    with pytest.raises(ScoehrError, match="No whole patient fits"):
        synthesizer.sample(2)
