"""The codec round-trips tables, and encodes partial rows and conditions."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import ndtri

from scoehr.common.parsed_column import UNKNOWN_LABEL
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.io.dataframes import convert_arrow_to_frame
from scoehr.sampling.rejection import sample_rows_with_rejection
from scoehr.schema.parsed_table import is_elementwise_equal


def generate_random_frame(rng):
    """Return columns of every type, some of them dependent, with random missing values and storage types."""
    row_count = int(rng.choice([20, 45, 150, 600]))
    start_dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(
        rng.integers(0, rng.choice([3, 400, 30_000]), row_count), "D"
    )
    levels = rng.zipf(1.6, row_count).clip(max=30)
    column_factories = [
        lambda: rng.normal(rng.choice([0, 1e6]), 10.0 ** rng.integers(-3, 4), row_count).round(rng.integers(0, 6)),
        lambda: rng.normal(size=row_count).astype(np.float32),
        lambda: pd.array(rng.poisson(rng.choice([0.1, 3, 200]), row_count), "Int64"),
        lambda: np.where(rng.random(row_count) < 0.2, "<0.5", rng.gamma(2, 2, row_count).round(1).astype(str)),
        lambda: pd.array(rng.random(row_count) < rng.choice([0.01, 0.5]), "boolean"),
        lambda: pd.Categorical([f"level {number}" for number in levels]),
        lambda: np.where(levels > 2, "many", "few"),
        lambda: levels * 2 + 1,
        lambda: rng.choice(["None", "NA", 'é,"x"', "0389"], row_count),
        lambda: np.full(row_count, "same"),
        lambda: start_dates,
        lambda: start_dates.strftime("%d-%b-%Y"),
        lambda: start_dates + pd.to_timedelta(levels, "D"),
        lambda: start_dates + pd.to_timedelta(rng.integers(0, 200_000, row_count), "s"),
    ]
    frame = pd.DataFrame(
        {
            f"column {chr(97 + index)}": column_factories[rng.integers(len(column_factories))]()
            for index in range(rng.integers(1, 9))
        }
    )
    common_missing_mask = rng.random(row_count) < 0.3
    for name in frame:
        column_missing_mask = rng.random(row_count) < rng.choice([0, 0, 0, 0.1, 0.1, 0.9, 1])
        frame[name] = frame[name].mask(common_missing_mask if rng.random() < 0.25 else column_missing_mask)
    return frame.assign(sex=rng.choice(["F", "M"], row_count))


def run_round_trip(fitted, columns):
    arrays = fitted.codec.encode_table(columns, len(fitted.table))
    gaussianized_values = ndtri(arrays["quantiles"].astype(float).mean(2).clip(1e-9, 1 - 1e-9))
    decoded_columns, violation_mask = fitted.codec.reconstruct_columns(
        arrays["tokens"], gaussianized_values, np.random.default_rng(0)
    )
    return fitted.codec.render_table(decoded_columns, range(len(violation_mask)), len(violation_mask)), violation_mask


@pytest.mark.parametrize("seed", range(40))
def test_round_trip_is_exact_without_disclosure_control(fit_table, seed):
    frame = generate_random_frame(np.random.default_rng(seed))
    fitted = fit_table(frame, k=1)
    columns = fitted.schema.parse_table(fitted.table)
    table, violation_mask = run_round_trip(fitted, columns)
    assert convert_arrow_to_frame(table).dtypes.astype(str).equals(frame.dtypes.astype(str))
    violation_count = sum(fitted.schema.count_violations(fitted.table))
    assert violation_mask.sum() <= violation_count
    for name, column in fitted.schema.parse_table(table).items():
        assert (~is_elementwise_equal(column, columns[name])).sum() <= violation_count, name


@pytest.mark.parametrize("seed", range(40, 80))
def test_round_trip_modifies_only_protected_values(fit_table, seed):
    fitted = fit_table(generate_random_frame(np.random.default_rng(seed)))
    real_columns = fitted.schema.parse_table(fitted.table)
    table = run_round_trip(fitted, real_columns)[0]
    assert table.schema.names == fitted.table.schema.names
    constrained_columns = {name for constraint in fitted.schema.rules for name in constraint.column_names}
    constrained_columns |= set(fitted.codec.transform_pipeline.transform_by_column)
    for name, column in fitted.schema.parse_table(table).items():
        real_column = real_columns[name]
        real_numbers = real_column.to_numbers()
        is_rare_flag = name in fitted.codec.rare_flag_sampler.rare_labels
        if name not in constrained_columns and not is_rare_flag:
            is_common = np.bincount(real_column.value_indices)[real_column.value_indices] >= 5
            lower_bounds, upper_bounds = fitted.codec.column_encoders[name].compute_bin_bounds()
            has_lossless_numbers = name in fitted.codec.gaussianized_columns or (lower_bounds == upper_bounds).all()
            is_lossless = np.isnan(real_numbers) | has_lossless_numbers
            assert is_elementwise_equal(column, real_column)[is_common & is_lossless].all(), name
        sorted_numbers = np.sort(real_numbers[~np.isnan(real_numbers)])
        decoded_numbers = column.to_numbers()
        decoded_numbers = decoded_numbers[~np.isnan(decoded_numbers)]
        if len(decoded_numbers):
            assert sorted_numbers[4] <= decoded_numbers.min() <= decoded_numbers.max() <= sorted_numbers[-5], name
        label_indices = np.unique(column.value_indices).astype(int) - len(column.distinct_numbers)
        for label in {column.distinct_labels[index] for index in label_indices[label_indices >= 0]}:
            assert is_rare_flag or label in (None, "(rare)", "-1") or real_column.has_label(label).sum() >= 5, name
    fitted.sample_independent_rows(200)


@pytest.fixture(scope="module")
def emergency_fit(fit_table):
    frame = simulate_emergency_visits(2000)
    secondary_codes = np.array(["I10", "E11.9", "I10;E11.9", "J45.9;I10", "E78.5;J45.9;I10"])[frame.triage - 1]
    return fit_table(frame.assign(icd_codes=np.where(frame.diabetes, "Z79.4;" + secondary_codes, secondary_codes)))


def test_training_tokens_are_known_and_satisfy_masks(emergency_fit):
    tokens = dict(
        zip(emergency_fit.codec.token_columns, emergency_fit.training_set.train_arrays["tokens"].T, strict=True)
    )
    assert emergency_fit.training_set.train_arrays["tokens"].min() == 0
    assert emergency_fit.codec.pairwise_masks
    assert all(
        is_allowed[tokens[first], tokens[second]].all()
        for (first, second), is_allowed in emergency_fit.codec.pairwise_masks.items()
    )


def test_unobserved_values_are_encoded_as_unknown(emergency_fit):
    columns = emergency_fit.schema.parse_table(emergency_fit.table.slice(0, 4))
    is_hidden = np.array([True, False, False, False])
    arrays = emergency_fit.codec.encode_table(
        {"sex": columns["sex"].replace_rows(is_hidden, UNKNOWN_LABEL), "arrived": columns["arrived"]}, 4
    )
    known_masks = dict(zip(emergency_fit.codec.token_columns, (arrays["tokens"] >= 0).T.tolist(), strict=True))
    assert known_masks.pop("sex") == [False, True, True, True]
    assert all(is_known == [name.startswith("arrived")] * 4 for name, is_known in known_masks.items())
    assert (arrays["quantiles"] == [0, 1]).all()


def test_conditions_become_token_masks_and_quantile_ranges(emergency_fit):
    codec = emergency_fit.codec

    def encode_condition(name, values):
        return codec.encode_condition(
            name, emergency_fit.schema.modeled_columns[name].parse_column(pa.chunked_array([values]))
        )

    masks, _ = encode_condition("complaint", ["fever"])
    assert set(np.array(codec.column_encoders["diagnosis"].labels)[masks["diagnosis"]]) == {
        "B34.9",
        "N39.0",
        "A41.9",
        "J10.1",
    }
    masks, _ = encode_condition("arrived", np.arange("2024-03-01", "2024-05-01", dtype="datetime64[D]").astype(str))
    assert {name: int(mask.sum()) for name, mask in masks.items()} == {"arrived [year]": 1, "arrived [month]": 2}
    masks, ranges = encode_condition("lactate", [2.0, 99.0])
    assert masks["lactate_tested"].tolist() == [False, True]
    assert 0.5 < ranges["lactate"][0] < ranges["lactate"][1] == pytest.approx(1)
    masks, _ = encode_condition("icd_codes", ["Z79.4;E11.9", "Z79.4;I10;E11.9"])
    assert masks["icd_codes [has E11.9]"].tolist() == [False, True]
    assert "icd_codes [has I10]" not in masks


def test_accepted_rows_get_consecutive_identifiers(emergency_fit):
    codec = emergency_fit.codec
    rng = np.random.default_rng(0)
    tokens = np.column_stack(
        [rng.integers(len(codec.column_encoders[name].token_frequencies), size=500) for name in codec.token_columns]
    )
    gaussianized_values = rng.normal(size=(500, len(codec.gaussianized_columns)))
    accepted_rows = codec.decode_valid_rows(tokens, gaussianized_values, range(100, 600), 600, rng)
    assert 0 < len(accepted_rows) < 500 == len(codec.decode_table(tokens, gaussianized_values, range(500), 500, rng))
    assert (np.diff(accepted_rows["patient_id"]) == 1).all()
    assert len(codec.decode_valid_rows(tokens, gaussianized_values, range(7), 600, rng)) == 7


def test_rejection_sampling_fills_and_counts_requested_rows(fit_table):
    frame = {"a": [0, 0, 1] * 100, "b": [0, 1, 0] * 100, "c": [1, 0, 0, 0] * 75, "patient_id": np.arange(300)}
    fitted = fit_table(frame, "rules: [{rule: never, values: {a: [1], b: [1], c: [1]}}]")
    rng = np.random.default_rng(0)

    def sample_rows(flag_probability):
        def sample_tokens(row_count, _):
            return (rng.random((row_count, 3)) < flag_probability).astype(int), np.empty((row_count, 0))

        return sample_rows_with_rejection(fitted.codec, sample_tokens, range(800), 800, rng)

    table, statistics = sample_rows(0.5)
    assert fitted.schema.count_violations(table) == [0]
    assert (np.diff(table["patient_id"]) == 1).sum() == 799
    assert (statistics.resampled_row_count, statistics.invalid_row_count) == (pytest.approx(100, abs=30), 0)
    table, statistics = sample_rows(1)
    assert len(table) == statistics.invalid_row_count == 800
    assert "may break a rule" in statistics.format_summary(800)
