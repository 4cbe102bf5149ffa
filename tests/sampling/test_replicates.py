"""Several independent datasets from one model."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from scoehr import ScoehrError, Synthesizer
from scoehr.cli.app import app
from tiny import TINY


@pytest.fixture(scope="module")
def synthesizer():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(20, 90, 234), "sex": rng.choice(["F", "M"], 234)})
    return Synthesizer(TINY, quiet=True).fit(table)


def test_datasets_differ_and_a_seed_repeats_them(synthesizer):
    first, second = synthesizer.sample_datasets(2, 50, seed=1)
    assert len(first) == len(second) == 50
    assert not first.equals(second)
    pd.testing.assert_frame_equal(synthesizer.sample_datasets(3, 50, seed=1)[1], second)
    assert not any(dataset.equals(second) for dataset in synthesizer.sample_datasets(2, 50, seed=2))


def test_command_writes_datasets_of_the_training_size(synthesizer, tmp_path):
    synthesizer.save(tmp_path / "model")
    arguments = ["sample", str(tmp_path / "model"), "--datasets", "3", "--seed", "1", "--out", f"{tmp_path}/copies/"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    datasets = [pd.read_parquet(path) for path in sorted((tmp_path / "copies").glob("*.parquet"))]
    assert list(map(len, datasets)) == [230] * 3
    assert datasets[2]["age"].tolist() == synthesizer.sample_datasets(3, seed=1)[2]["age"].tolist()


def test_overwrite_removes_surplus_datasets_and_keeps_other_files(synthesizer, tmp_path):
    directory = tmp_path / "copies"
    synthesizer.sample_datasets_to(directory, 3, 10)
    (directory / "notes.txt").write_text("mine")
    with pytest.raises(ScoehrError, match="--overwrite"):
        synthesizer.sample_datasets_to(directory, 1, 10)
    synthesizer.sample_datasets_to(directory, 1, 10, overwrite=True)
    assert {path.name for path in directory.iterdir()} == {"_datasets.json", "notes.txt", "synthetic_1.parquet"}


def test_file_output_and_invalid_count_are_refused(synthesizer, tmp_path):
    with pytest.raises(ScoehrError, match="writes a directory"):
        synthesizer.sample_datasets_to(tmp_path / "copies.csv", 2, 10)
    with pytest.raises(ScoehrError, match="number of datasets"):
        synthesizer.sample_datasets(0, 10)
