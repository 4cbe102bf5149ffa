"""Training on a Parquet directory that is too large to hold."""

import numpy as np
import pandas as pd
import pytest
import torch

from scoehr import Synthesizer
from scoehr.config.root import Config
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.execution.local import LocalExecutor
from scoehr.preprocessing import streaming
from scoehr.training import sharded_batch_source
from scoehr.training.sharded_batch_source import ShardedBatchSource

ROW_COUNT = 6000
SMALL = {"max_cells_in_memory": 1000 * 6}


def prepare_dataset(table_directory, shard_directory):
    config = Config.from_source(SMALL)
    return streaming.prepare_streaming_dataset(table_directory, None, config, LocalExecutor("cpu"), shard_directory)


@pytest.fixture
def table_directory(tmp_path, monkeypatch):
    """Each patient has two rows, in different parts. One has a hundred more, and a complaint of their own."""
    monkeypatch.setattr("scoehr.io.partitions.STREAMING_ROW_THRESHOLD", 0)
    monkeypatch.setattr(streaming, "INFERENCE_SAMPLE_ROW_COUNT", 200)
    frame = simulate_emergency_visits(ROW_COUNT)[["patient_id", "age", "sex", "complaint", "lactate", "admitted"]]
    frame["patient_id"] = 100_000 + np.arange(ROW_COUNT) % (ROW_COUNT // 2)
    frame.loc[ROW_COUNT - 100 :, ["patient_id", "complaint"]] = 5_000_000, "snake bite"
    (tmp_path / "table").mkdir()
    for start in range(0, ROW_COUNT, 1500):
        frame[start : start + 1500].to_parquet(tmp_path / "table" / f"{start:05}.parquet", index=False)
    return tmp_path / "table"


def test_every_patient_is_encoded_once_with_row_cap(table_directory, tmp_path):
    with prepare_dataset(table_directory, tmp_path / "checkpoint.rows") as dataset:
        source = ShardedBatchSource(dataset.shard_paths, dataset.shard_row_counts, dataset.checksum)
        assert (tmp_path / "checkpoint.rows").stat().st_mode & 0o777 == 0o700
        assert len(source) + len(dataset.training_set.validation_arrays["tokens"]) == ROW_COUNT - 98
        assert source.get_batch((0,), 0, len(source), slice(None))["tokens"].min() >= 0
    assert (dataset.patient_count, dataset.training_set.codec.table_schema.patient_key) == (
        ROW_COUNT // 2 + 1,
        "patient_id",
    )
    assert not (tmp_path / "checkpoint.rows").exists()


def test_streamed_model_is_private_and_reproducible(table_directory, tiny_config, capsys):
    first, second = (Synthesizer(tiny_config, **SMALL).fit(table_directory) for _ in range(2))
    assert "it is streamed" in capsys.readouterr().err
    assert first.artifact.serialized_weights == second.artifact.serialized_weights
    sample = first.sample(500)
    pd.testing.assert_series_equal(sample.dtypes, pd.read_parquet(table_directory).dtypes)
    assert sample["patient_id"].min() > 5_000_000
    assert "snake" not in first.artifact.metadata.model_dump_json()


def test_epoch_covers_each_row_once_for_any_worker_count(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "ROWS_PER_SHARD", 7)
    monkeypatch.setattr(sharded_batch_source, "SHARDS_PER_SHUFFLE_WINDOW", 4)
    files, sizes, _ = zip(*streaming._write_encoded_shards({"tokens": np.arange(100)}, f"{tmp_path}/rows"), strict=True)
    source = ShardedBatchSource(list(files), np.array(sizes), b"").add_derived_features(
        lambda batch: {"twice": 2 * batch["tokens"]}
    )

    def read_epochs(*parts):
        return torch.cat([source.get_batch((1,), step, 8, part)["twice"] for step in range(25) for part in parts]) // 2

    first, second = read_epochs(slice(None)).view(2, 100).tolist()
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second
    assert read_epochs(slice(3), slice(3, 8)).tolist() == first + second
    assert sum(len(window["tokens"]) for window in source._window_cache.values()) <= 28


def test_unnamed_key_is_found_by_its_repeats(table_directory):
    for part in table_directory.iterdir():
        frame = pd.read_parquet(part).rename(columns={"patient_id": "record_id"})
        frame.assign(sex=np.where(frame["record_id"] % 2, "F", "M")).to_parquet(part)
    with prepare_dataset(table_directory, None) as dataset:
        assert dataset.training_set.codec.table_schema.patient_key == "record_id"
