"""Generated sequences preserve the length distribution and the outcomes of long histories."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.dataframes import convert_frame_to_arrow
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.preprocessing.sequences.lengths import group_visit_numbers, truncate_histories
from scoehr.sampling.rejection import RejectionStatistics
from scoehr.sampling.sequences.patient_sequences import PatientSequences
from scoehr.sampling.sequences.replacement import replace_incomplete_patients
from scoehr.schema.patient_groups import cap_rows_per_patient
from scoehr.schema.table_schema import Schema
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema_inference.infer import infer_schema, resolve_table
from tiny import TINY


def create_visit_table(lengths):
    """Return a table with these visit counts, in which every second patient dies at the last visit."""
    lengths = np.asarray(lengths)
    rng = np.random.default_rng(0)
    patient_indices = np.repeat(np.arange(len(lengths)), lengths)
    visit_indices = np.concatenate([np.arange(length) for length in lengths])
    return pd.DataFrame(
        {
            "patient_id": patient_indices + 1,
            "egfr": rng.normal(70, 9, len(visit_indices)).round(1),
            "died": ((visit_indices == lengths[patient_indices] - 1) & (patient_indices % 2 == 0)).astype(int),
        }
    )


def add_dates(frame):
    rng = np.random.default_rng(1)
    days = rng.integers(0, 400, len(frame))[frame.patient_id] + 30 * frame.groupby("patient_id").cumcount()
    return frame.assign(seen=pd.Timestamp("2018-01-01") + pd.to_timedelta(days + rng.integers(0, 9, len(frame)), "D"))


def sample_patients(frame, **config):
    return Synthesizer(TINY, quiet=True, **config).fit(frame).sample(patients=1500, seed=0)


def assert_deaths_match(synthetic):
    assert synthetic.groupby("patient_id").died.max().mean() == pytest.approx(0.5, abs=0.07)
    assert not synthetic.died[synthetic.patient_id.duplicated(keep="last")].any()


def build_training_set(frame, schema=None):
    table = convert_frame_to_arrow(frame)
    return TrainingSet.from_table(table, infer_schema(table, schema), PrivacyConfig(), seed=0)


def get_positive_frequency(training_set, column_name):
    encoder = training_set.codec.column_encoders[column_name]
    return encoder.token_frequencies[encoder.labels.index("1")]


@pytest.mark.parametrize("with_dates", [False, True])
def test_fixed_length_and_final_death_are_preserved(with_dates):
    frame = create_visit_table([36] * 100)
    synthetic = sample_patients(add_dates(frame) if with_dates else frame)
    assert (synthetic.groupby("patient_id").size() == 36).mean() > 0.98
    assert_deaths_match(synthetic)


@pytest.mark.parametrize(
    "lengths",
    [np.arange(100, 160), np.ceil(3 * np.random.default_rng(0).pareto(1.1, 500)).clip(1, 400).astype(int)],
    ids=["over_100", "heavy_tailed"],
)
def test_length_distribution_matches(lengths):
    synthetic = sample_patients(create_visit_table(lengths))
    synthetic_lengths = synthetic.groupby("patient_id").size()
    for threshold in np.quantile(lengths, [0.1, 0.5, 0.75, 0.9]):
        assert (synthetic_lengths > threshold).mean() == pytest.approx((lengths > threshold).mean(), abs=0.07)
    assert synthetic_lengths.max() == np.sort(lengths)[-5]
    assert_deaths_match(synthetic)


def test_explicit_row_limit_preserves_outcomes():
    synthetic = sample_patients(create_visit_table([36] * 100), privacy={"max_rows_per_patient": 20})
    assert synthetic.groupby("patient_id").size().max() == 20
    assert_deaths_match(synthetic)


def test_row_limit_of_one_gives_unique_patients():
    assert sample_patients(create_visit_table([6] * 100), privacy={"max_rows_per_patient": 1}).patient_id.is_unique


def test_truncation_removes_middle_visits():
    shortened = truncate_histories(VisitOrdering(np.arange(15), np.r_[np.arange(12), np.arange(3)]), 8)
    assert shortened.row_indices.tolist() == [0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14]
    assert shortened.visit_indices.tolist() == [*range(8), 0, 1, 2]


def test_visit_groups_isolate_only_common_lengths():
    assert group_visit_numbers(np.array([12] * 5 + [23] + [40] * 5), k=5) == [1, 2, 12, 13, 40]


def test_incomplete_history_gets_longer_replacement_from_its_stratum():
    def generate_patients(patient_count, max_attempts):
        return PatientSequences.from_visits({}, np.resize([9, 2, 3, 8], patient_count))

    patients = PatientSequences.from_visits({}, np.array([4, 5, 1]), resampled_indices=[0, 1], incomplete_indices=[1])
    replaced = replace_incomplete_patients(
        patients, generate_patients, lambda patient_count: np.arange(patient_count) % 2
    )
    assert replaced.visit_counts.tolist() == [4, 8, 1]
    assert replaced.rejection_statistics == RejectionStatistics(resampled_row_count=1)
    assert not replaced.is_incomplete.any()


def test_independent_rows_keep_frequent_visitors_and_deaths():
    frame = create_visit_table([60] * 20 + [2] * 400)
    frame["frequent"] = (frame.patient_id <= 20).astype(int)
    training_set = build_training_set(frame, Schema(visits=False))
    assert get_positive_frequency(training_set, "frequent") == pytest.approx(frame.frequent.mean())
    assert get_positive_frequency(training_set, "died") == pytest.approx(frame.died.mean())


def test_downsampling_keeps_latest_row_of_shuffled_table():
    frame = add_dates(create_visit_table([500] + [3] * 100)).sample(frac=1, random_state=0)
    training_set = build_training_set(frame, Schema(visits=False))
    assert len(training_set.train_arrays["tokens"]) + len(training_set.validation_arrays["tokens"]) == 303
    assert get_positive_frequency(training_set, "died") == pytest.approx(frame.died.sum() / 303)


def test_patients_without_key_become_capped_independent_rows():
    frame = add_dates(create_visit_table([500] + [3] * 100)).sample(frac=1, random_state=0)
    table, schema = resolve_table(convert_frame_to_arrow(frame), Schema(), dropped_columns=["patient_id"])
    training_set = TrainingSet.from_table(table, schema, PrivacyConfig(), seed=0)
    assert training_set.codec.sequence_statistics is None
    assert training_set.codec.output_arrow_schema.names == ["egfr", "died", "seen"]
    assert get_positive_frequency(training_set, "died") == pytest.approx(frame.died.sum() / 303)
    assert any("no patient key" in note for note in training_set.notes)


def test_only_patients_above_kth_largest_are_downsampled():
    patient_ids = np.repeat(np.arange(8), [900, 80, 70, 60, 50, 40, 2, 1])
    retained_indices = cap_rows_per_patient(patient_ids, 5, "auto", np.random.default_rng(0))
    assert np.bincount(patient_ids[retained_indices]).tolist() == [50, 50, 50, 50, 50, 40, 2, 1]
    assert 899 in retained_indices


@pytest.mark.parametrize("placeholder", [None, "9999-12-31", "0000-00-00"])
def test_dated_deaths_are_preserved(placeholder):
    frame = add_dates(create_visit_table([12] * 60))
    frame["death_date"] = frame.seen.dt.strftime("%Y-%m-%d").where(frame.died == 1, placeholder)
    synthesizer = Synthesizer(TINY, quiet=True).fit(frame)
    synthetic = synthesizer.sample(patients=1500, seed=0)
    assert_deaths_match(synthetic)
    assert synthetic.death_date.str.startswith("20", na=False).tolist() == (synthetic.died == 1).tolist()
