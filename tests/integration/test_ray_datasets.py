"""`ray.data.Dataset` as input and output."""

import os

import pandas as pd
import pyarrow as pa
import pytest
import ray

from scoehr import Synthesizer, evaluate
from scoehr.common.errors import ScoehrError
from scoehr.config.compute import ComputeConfig
from scoehr.execution.factory import create_executor
from scoehr.sampling.row_sampler import CHUNK_ROW_COUNT

COLUMNS = ["age", "sex", "heart_rate", "admitted"]


def to_dataset(frame):
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return ray.data.from_arrow([table.slice(start, 100) for start in range(0, len(table), 100)])


def test_fit_on_dataset_equals_fit_on_table(two_workers, real_table, tiny_config):
    table = pa.Table.from_pandas(real_table, preserve_index=False)
    expected, actual = (Synthesizer(tiny_config, quiet=True).fit(data) for data in (table, to_dataset(real_table)))
    assert actual.artifact.serialized_weights == expected.artifact.serialized_weights


def test_large_dataset_is_streamed(two_workers, real_table, tiny_config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("scoehr.io.partitions.STREAMING_ROW_THRESHOLD", 0)
    synthesizer = Synthesizer(tiny_config, max_cells_in_memory=1500)
    synthesizer.fit(to_dataset(real_table[COLUMNS]), checkpoint=tmp_path / "checkpoint")
    assert "it is streamed" in capsys.readouterr().err
    assert synthesizer.artifact.metadata.patient_count == 600
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


def test_evaluate_on_datasets_equals_evaluate_on_frames(two_workers, real_table):
    frames = [real_table[COLUMNS][start : start + 200] for start in (0, 200, 400)]
    expected, actual = (
        evaluate(synthetic, train=train, holdout=holdout).metrics
        for synthetic, train, holdout in (frames, map(to_dataset, frames))
    )
    assert actual == expected


def test_sample_dataset_is_lazy_and_equals_sample(two_workers, model_directory):
    synthesizer = Synthesizer.load(model_directory, compute=two_workers, quiet=True)
    row_count = 2 * CHUNK_ROW_COUNT + 5
    assert isinstance(synthesizer.sample_dataset(10**7), ray.data.Dataset)  # generating these would take minutes
    batches = synthesizer.sample_dataset(row_count, seed=3).iter_batches(batch_format="pyarrow", batch_size=None)
    expected = Synthesizer.load(model_directory, compute={"device": "cpu"}, quiet=True).sample_chunks(row_count, seed=3)
    pd.testing.assert_frame_equal(pa.concat_tables(batches).to_pandas(), pa.concat_tables(expected).to_pandas())


def test_model_tasks_keep_one_function_copy_per_worker(two_workers):
    calls = []

    def count_calls(item):
        calls.append(item)
        return os.getpid(), len(calls)

    results = list(create_executor(ComputeConfig(**two_workers)).map_model_tasks(count_calls, range(8)))
    assert len({process_id for process_id, _ in results}) <= 2
    assert [call_count for _, call_count in results].count(1) <= 2


def test_model_task_is_retried_after_its_worker_dies(two_workers, tmp_path):
    def exit_once(item):
        if item == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return item

    assert list(create_executor(ComputeConfig(**two_workers)).map_model_tasks(exit_once, range(5))) == [0, 1, 2, 3, 4]
    assert (tmp_path / "died").exists()


def test_unexpected_worker_error_hides_its_message(two_workers):
    with pytest.raises(ScoehrError, match="unexpected ValueError") as error:
        list(create_executor(ComputeConfig(**two_workers)).map_tasks(float, ["Jane Doe"]))
    assert "Jane" not in str(error.value)
