"""Sampling to a directory, and what a full disk does."""

import json
import re
import resource
import signal
from contextlib import contextmanager

import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.common.errors import ScoehrError
from scoehr.io.dataframes import convert_arrow_to_frame
from scoehr.io.files import read_table
from scoehr.sampling import shard_writer

ROW_COUNT = 450


@pytest.fixture
def synthesizer(model_directory, monkeypatch):
    """Three shards of two small chunks."""
    monkeypatch.setattr("scoehr.sampling.row_sampler.CHUNK_ROW_COUNT", 100)
    monkeypatch.setattr(shard_writer, "CHUNKS_PER_SHARD", 2)
    return Synthesizer.load(model_directory, compute={"device": "cpu"})


def interrupt_last_shard(synthesizer, out, monkeypatch):
    def write_shard(sampler, directory, shard_index, original=shard_writer._write_shard):
        if shard_index == 2:
            raise KeyboardInterrupt
        return original(sampler, directory, shard_index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard_writer, "_write_shard", write_shard)
        synthesizer.sample_to(out, ROW_COUNT)


def test_shards_equal_single_file_and_cost_is_printed_first(synthesizer, tmp_path, capsys):
    synthesizer.sample_to(tmp_path / "out", ROW_COUNT, seed=0)
    assert "in 3 shards, and about 0:00:" in capsys.readouterr().err.splitlines()[0]
    pd.testing.assert_frame_equal(
        convert_arrow_to_frame(read_table(tmp_path / "out")), synthesizer.sample(ROW_COUNT, seed=0)
    )
    assert len(pd.read_parquet(tmp_path / "out")) == ROW_COUNT
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_resume_keeps_finished_shards(synthesizer, tmp_path, monkeypatch):
    interrupt_last_shard(synthesizer, out := tmp_path / "out", monkeypatch)
    assert not out.exists()
    modification_time = (tmp_path / "out.partial" / "part-000001.parquet").stat().st_mtime_ns
    for other in ({"rows": ROW_COUNT + 1}, {"rows": ROW_COUNT, "seed": 1}):
        with pytest.raises(ScoehrError, match="other data or settings"):
            synthesizer.sample_to(out, **other, resume=True)
    synthesizer.sample_to(out, ROW_COUNT, resume=True)
    assert (out / "part-000001.parquet").stat().st_mtime_ns == modification_time
    seed = json.loads((out / shard_writer.SUCCESS_MARKER_FILENAME).read_text())["seed"]
    pd.testing.assert_frame_equal(convert_arrow_to_frame(read_table(out)), synthesizer.sample(ROW_COUNT, seed=seed))


def test_overwrite_removes_stale_shards_and_keeps_user_files(synthesizer, tmp_path, monkeypatch):
    interrupt_last_shard(synthesizer, out := tmp_path / "out", monkeypatch)
    synthesizer.sample_to(out, ROW_COUNT, seed=1)
    pd.testing.assert_frame_equal(convert_arrow_to_frame(read_table(out)), synthesizer.sample(ROW_COUNT, seed=1))
    (out / "notes.txt").write_text("mine")
    with pytest.raises(ScoehrError, match="already exists"):
        synthesizer.sample_to(out, 10)
    synthesizer.sample_to(out, 10, overwrite=True)
    assert len(read_table(out)) == 10
    assert (out / "notes.txt").read_text() == "mine"


@contextmanager
def limit_file_size(size):
    """The system itself fails the write, part of the way through a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out"])
def test_failed_write_keeps_earlier_output(scoehr, model_directory, tmp_path, name):
    command = ("sample", model_directory, "--out", tmp_path / name, "--overwrite", "--rows")
    assert scoehr(*command, 10).code == 0
    before = read_table(tmp_path / name)
    with limit_file_size(20_000):
        outcome = scoehr(*command, 3000)
    assert outcome.code == 1
    assert re.fullmatch(r"Error: Cannot write \S+: File too large\.", outcome.err.splitlines()[-1])
    assert read_table(tmp_path / name).equals(before)


def test_failed_checkpoint_write_only_warns(real_table, tiny_config, model_directory, tmp_path, capsys):
    (tmp_path / "checkpoint").write_text("earlier")
    with limit_file_size(20_000):
        artifact = Synthesizer(tiny_config).fit(real_table, checkpoint=tmp_path / "checkpoint").artifact
    assert "could not save the checkpoint" in capsys.readouterr().err
    assert (tmp_path / "checkpoint").read_text() == "earlier"
    assert artifact.serialized_weights == Synthesizer.load(model_directory).artifact.serialized_weights


def test_user_directory_is_not_used_for_staging(synthesizer, tmp_path):
    (tmp_path / "out.partial").mkdir()
    (tmp_path / "out.partial" / "notes.txt").write_text("mine")
    with pytest.raises(ScoehrError, match="contains other files"):
        synthesizer.sample_to(tmp_path / "out", 10)
    assert (tmp_path / "out.partial" / "notes.txt").exists()


def test_shards_on_another_disk_are_an_error(synthesizer, tmp_path, monkeypatch):
    def write_shard(sampler, directory, shard_index, original=shard_writer._write_shard):
        return original(sampler, tmp_path / "other disk" if shard_index == 1 else directory, shard_index)

    monkeypatch.setattr(shard_writer, "_write_shard", write_shard)
    with pytest.raises(ScoehrError, match="1 of 3 shards are missing"):
        synthesizer.sample_to(tmp_path / "out", ROW_COUNT)
    assert not (tmp_path / "out").exists()
