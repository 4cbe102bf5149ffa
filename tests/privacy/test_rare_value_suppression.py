"""Disclosure control suppresses rare values and clips extremes, counting patients and not rows."""

import numpy as np
import pandas as pd
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn
from scoehr.preprocessing.quantile_function import QuantileFunction
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.schema.patient_groups import cap_rows_per_patient, split_rows_by_patient


@pytest.fixture
def rng():
    return np.random.default_rng(4)


def test_labels_below_k_patients_are_suppressed(fit_table):
    jobs = ["clerk"] * 90 + ["nurse"] * 5 + ["pilot"] * 4 + ["jockey"] * 3
    fitted = fit_table({"job": pd.Categorical(jobs)})
    assert dict(fitted.decode_training_rows().job.value_counts()) == {"clerk": 90, "nurse": 5, "(rare)": 7}
    assert not any(job in fitted.codec.model_dump_json() for job in ("pilot", "jockey"))
    assert fitted.training_set.modified_fractions["job"] == pytest.approx(7 / 102)
    assert "nurse" not in fit_table({"job": jobs}, k=6).codec.model_dump_json()
    assert "jockey" in set(fit_table({"job": jobs}, pool_rare=False).decode_training_rows().job)


def test_small_pool_becomes_most_frequent_label(fit_table):
    assert set(fit_table({"job": ["clerk"] * 60 + ["nurse"] * 30 + ["pilot"] * 2}).decode_training_rows().job) == {
        "clerk",
        "nurse",
    }


def test_threshold_counts_patients_not_rows(fit_table):
    frame = {"patient_id": [1] * 12 + list(range(2, 90)), "job": ["pilot"] * 12 + ["clerk", "nurse"] * 44}
    assert "pilot" not in fit_table(frame, max_rows_per_patient=None).codec.model_dump_json()


def test_rare_code_rolls_up_to_parent(fit_table):
    codes = ["I10"] * 60 + ["E11.9"] * 30 + ["E11.21", "E11.22", "E11.3", "E11.4", "E11.5"]
    assert dict(fit_table({"diagnosis": codes}).decode_training_rows().diagnosis.value_counts()) == {
        "I10": 60,
        "E11.9": 30,
        "E11": 5,
    }


def test_rare_marker_fits_integer_column(fit_table):
    synthetic = fit_table({"ward_code": [1] * 50 + [2] * 40 + [71, 72, 73, 74, 75]}).decode_training_rows().ward_code
    assert synthetic.dtype == np.int64
    assert set(synthetic) == {1, 2, -1}


def test_rare_flags_are_sampled_at_mean_prevalence(fit_table, rng):
    row_indices = np.arange(200)
    fitted = fit_table(
        {"age": rng.integers(20, 90, 200), "a": (row_indices < 1).astype(int), "b": (row_indices < 3).astype(int)}
    )
    assert not {"a", "b"} & set(fitted.codec.token_columns)
    assert np.allclose(fitted.sample_independent_rows(40_000)[["a", "b"]].mean(), 2 / 200, atol=0.002)


def test_numbers_are_clipped_and_never_stored(fit_table, rng):
    weight = rng.lognormal(4.3, 0.3, 500).round(6)
    fitted = fit_table({"weight": weight})
    synthetic = fitted.sample_independent_rows().weight
    quantile_function = fitted.codec.column_encoders["weight"].quantile_function
    assert np.sort(weight)[4] < synthetic.min() < synthetic.max() < np.sort(weight)[-5]
    assert not np.isin(quantile_function.point_masses + quantile_function.knots, weight).any()
    assert min(quantile_function.knot_probabilities) >= 5 / 500
    assert fit_table({"weight": weight}, clip_extremes=False).sample_independent_rows().weight.max() > synthetic.max()


def test_fallback_value_hides_exact_median(fit_table, rng):
    weights = rng.normal(80, 9, 301).round(6)
    fitted = fit_table({"weight": [*weights.astype(str), *["refused"] * 3, *["broken"] * 3]})
    assert not np.isin(fitted.codec.column_encoders["weight"].quantile_function.point_masses, weights).any()


def test_repeated_extreme_rows_leave_bounds_unchanged(fit_table, rng):
    frame = {"patient_id": [1] * 15 + list(range(2, 202)), "weight": [333.3] * 15 + list(rng.normal(70, 9, 200))}
    assert fit_table(frame, max_rows_per_patient=None).sample_independent_rows().weight.max() < 100


def test_split_and_row_cap_respect_patients(rng):
    patient_ids = np.concatenate([np.zeros(500, int), np.repeat(np.arange(1, 101), 3)])
    train_indices, holdout_indices = split_rows_by_patient(len(patient_ids), patient_ids, 0.2, rng)
    assert not set(patient_ids[train_indices]) & set(patient_ids[holdout_indices])
    assert len(set(patient_ids[holdout_indices])) == 20
    assert np.bincount(patient_ids[cap_rows_per_patient(patient_ids, 5, 20, rng)]).tolist() == [3] * 101


def test_identifiers_are_regenerated_and_reported(fit_table):
    frame = {"patient_id": np.arange(100, 200), "surname": ["Smith", "Jones"] * 50, "sex": ["F", "M"] * 50}
    fitted = fit_table(frame)
    assert not set(fitted.sample_independent_rows().patient_id) & set(frame["patient_id"])
    assert "Smith" not in fitted.codec.model_dump_json()
    assert all(name in " ".join(fitted.training_set.notes) for name in ("'patient_id'", "'surname'"))


def test_modified_fraction_is_reported(fit_table):
    fitted = fit_table({"diagnosis": ["I10"] * 20 + [f"K{10 + i}.1" for i in range(80)]})
    assert fitted.training_set.modified_fractions["diagnosis"] == pytest.approx(0.8)
    assert "'diagnosis' (80%)" in " ".join(fitted.training_set.notes)


def test_many_rows_of_few_patients_are_rejected(fit_table):
    with pytest.raises(ScoehrError, match="Too few patients to protect: 6"):
        fit_table({"patient_id": np.repeat(np.arange(6), 50), "sex": ["F", "M"] * 150})


@pytest.mark.parametrize("has_patient_key", [False, True])
def test_frequency_table_counts_distinct_patients(rng, has_patient_key):
    numbers = np.where(rng.random(5000) < 0.1, np.nan, rng.zipf(1.5, 5000).clip(max=400))
    patient_ids = rng.integers(0, 60, 5000) if has_patient_key else None
    frequencies = FrequencyTable.from_column(ParsedColumn.from_numbers(numbers), patient_ids, 5)
    groups = pd.Series(patient_ids if has_patient_key else np.arange(5000)).groupby(numbers, dropna=False)
    assert frequencies.row_counts.tolist() == groups.size().tolist()
    assert frequencies.count_patients_per_value().tolist() == groups.nunique().clip(upper=5).tolist()


def test_frequency_table_ignores_unknown_cells():
    frequencies = FrequencyTable.from_column(
        ParsedColumn.from_labels(["a", UNKNOWN_LABEL], np.array([0, 1, 1, 0])), np.arange(4), 5
    )
    assert (frequencies.labels, frequencies.row_counts.tolist(), frequencies.count_patients_per_value().tolist()) == (
        ("a",),
        [2],
        [2],
    )


def test_quantile_function_inverts_and_preserves_grid(rng):
    numbers = np.where(rng.random(3000) < 0.4, 0, rng.gamma(2, 30, 3000).round(1))
    quantile_function = QuantileFunction.from_frequency_table(
        FrequencyTable.from_column(ParsedColumn.from_numbers(numbers), None, 5), 5
    )
    samples = quantile_function.compute_inverse_cdf(np.linspace(0, 1, 10_001))
    assert (samples == 0).mean() == pytest.approx((numbers == 0).mean(), abs=0.001)
    assert np.array_equal(samples, samples.round(1))
    inner_numbers = numbers[numbers < np.sort(numbers)[-10]]
    assert np.array_equal(
        quantile_function.compute_inverse_cdf(np.mean(quantile_function.compute_cdf_intervals(inner_numbers), axis=0)),
        inner_numbers,
    )
