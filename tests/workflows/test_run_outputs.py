"""Output validation and overwrite behavior of `scoehr run` and `scoehr review make`."""

import numpy as np
import pandas as pd
import pytest

from scoehr import ScoehrError, Synthesizer
from scoehr.workflows import run
from tiny import TINY


@pytest.fixture
def patients():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"sex": rng.choice(["F", "M"], 200), "age": rng.integers(20, 90, 200)})


def test_format_change_replaces_only_release_files(patients, tmp_path):
    patients.to_csv(tmp_path / "in.csv", index=False)
    patients.to_parquet(tmp_path / "in.parquet")
    synthesizer = Synthesizer(TINY, quiet=True, privacy={"tests": False})
    run.run_pipeline(synthesizer, tmp_path / "in.csv", tmp_path / "out")
    (tmp_path / "out/release/synthetic.xlsx").write_text("the user's copy")
    run.run_pipeline(synthesizer, tmp_path / "in.parquet", tmp_path / "out", overwrite=True)
    names = sorted(path.name for path in (tmp_path / "out/release").iterdir())
    assert names == ["report.html", "synthetic.parquet", "synthetic.xlsx"]


def test_run_rejects_unwritable_output_before_training(patients, tmp_path, monkeypatch):
    patients.to_excel(tmp_path / "in.xlsx", index=False)
    monkeypatch.delattr(Synthesizer, "fit_prepared_table")
    with pytest.raises(ScoehrError, match="at most 1,048,575 rows"):
        run.run_pipeline(Synthesizer(TINY, quiet=True), tmp_path / "in.xlsx", tmp_path / "out", row_count=2_000_000)


def test_review_overwrite_keeps_user_workbooks(scoehr, patients, tmp_path):
    patients.to_csv(tmp_path / "in.csv", index=False)
    command = ("review", "make", tmp_path / "in.csv", "--train", tmp_path / "in.csv", "--out", tmp_path / "review")
    scoehr(*command, "--records", 10)
    (tmp_path / "review/workbooks/reviewer-1 rated.xlsx").write_text("ratings")
    scoehr(*command, "--records", 10, "--reviewers", 1, "--overwrite")
    names = sorted(path.name for path in (tmp_path / "review/workbooks").iterdir())
    assert names == ["reviewer-1 rated.xlsx", "reviewer-1.xlsx"]
