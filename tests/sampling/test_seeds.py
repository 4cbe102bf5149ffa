"""Unseeded calls give new rows, and each seed has its own identifiers."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr import Synthesizer
from scoehr.common.seeding import SampleSeed
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.schema.column_types import IdentifierType
from tiny import TINY

REAL_TABLE = simulate_emergency_visits(300)


def fit_synthesizer(frame, **config):
    return Synthesizer(TINY, quiet=True, **config).fit(frame)


def assert_distinct_samples(first, second):
    assert not first.patient_id.isin(second.patient_id).any()
    assert (first.age != second.age).mean() > 0.5


def generate_identifiers(real_values, row_count, seed):
    column = pa.chunked_array([real_values])
    return (
        IdentifierType()
        .infer_parameters(column)
        .generate_values(range(row_count), row_count, column.type, SampleSeed(seed), "id")
    )


@pytest.fixture(scope="module")
def synthesizer():
    return fit_synthesizer(REAL_TABLE)


def test_unseeded_calls_and_different_seeds_give_new_rows(synthesizer):
    samples = [
        synthesizer.sample(50),
        synthesizer.sample(50),
        synthesizer.sample(50, seed=0),
        synthesizer.sample(80, seed=1).head(50),
    ]
    for pair in itertools.combinations(samples, 2):
        assert_distinct_samples(*pair)


def test_config_seed_makes_call_sequence_reproducible():
    synthesizers = [fit_synthesizer(REAL_TABLE, seed=1) for _ in range(2)]
    samples = [[synthesizer.sample(50), synthesizer.sample(50)] for synthesizer in synthesizers]
    for pair in zip(*samples, strict=True):
        pd.testing.assert_frame_equal(*pair)
    assert_distinct_samples(*samples[0])


def test_sample_command_gives_new_rows_per_process(tmp_path):
    fit_synthesizer(REAL_TABLE, seed=1).save(tmp_path / "model")
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for path in paths:
        command = ["sample", tmp_path / "model", "--rows", "50", "--out", path]
        subprocess.run([sys.executable, "-m", "scoehr", *command], capture_output=True, check=True)
    assert_distinct_samples(*map(pd.read_csv, paths))


def test_unseeded_imputations_differ(synthesizer):
    partial_table = REAL_TABLE.assign(age=REAL_TABLE.age.where(REAL_TABLE.index % 2 == 0))
    assert not synthesizer.impute(partial_table).equals(synthesizer.impute(partial_table))
    assert synthesizer.impute(partial_table, seed=3).equals(synthesizer.impute(partial_table, seed=3))


@pytest.mark.parametrize(
    "real_values",
    [
        pa.array(range(1, 900), pa.int16()),
        pa.array(range(10**9, 2**31, 10**7), pa.int32()),
        pa.array(range(1, 900), pa.float32()),
        pa.array(range(10**18, 9 * 10**18, 10**16), pa.int64()),
        pa.array([str(number) for number in range(10**14, 10**15, 10**12)]),
    ],
    ids=lambda values: str(values.type),
)
def test_identifiers_are_disjoint_exact_and_keep_dtype(real_values):
    samples = [generate_identifiers(real_values, 200, seed) for seed in range(10)]
    generated = pa.concat_arrays(samples)
    assert generated.type == real_values.type
    assert len(generated.unique()) == 2000
    assert not set(generated.to_pylist()) & set(real_values.to_pylist())
    assert max(map(int, generated.to_pylist())) < 10**15


def test_too_narrow_identifier_dtype_is_widened():
    generated = generate_identifiers(pa.array(range(1, 100), pa.int8()), 500, seed=0).to_numpy()
    assert len(set(generated)) == 500
    assert generated.min() >= 100


def test_identifiers_avoid_other_and_dropped_column_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "patient_id": np.arange(1, 901, dtype="int16"),
            "encounter_id": 1000 + 3 * np.arange(900),
            "mrn": 4000 + 5 * np.arange(900),
            "age": rng.integers(20, 90, 900),
        }
    )
    synthesizer = fit_synthesizer(frame, drop=["mrn"])
    real_values = set(frame[["patient_id", "encounter_id", "mrn"]].to_numpy().ravel())
    for column_type in synthesizer.schema.unmodeled_columns.values():
        assert real_values.isdisjoint([column_type.start, *column_type.unused])
    for seed in range(10):
        synthetic = synthesizer.sample(2000, seed=seed)
        assert synthetic.patient_id.dtype == "int16"
        assert real_values.isdisjoint([*synthetic.patient_id, *synthetic.encounter_id])
