"""Tables over a limit, full disks, and the read options of each entry point."""

import gzip
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter

from scoehr import ScoehrError, Synthesizer, evaluate
from scoehr.common import limits
from scoehr.io.files import read_table, write_table
from tiny import TINY


@pytest.fixture
def memory_limit(monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 100_000_000)


@pytest.mark.usefixtures("memory_limit")
def test_gzip_exceeding_memory_limit_is_rejected(tmp_path):
    block = gzip.compress((b"F," + b"a" * 98 + b"\n") * 100_000)
    (tmp_path / "large.csv.gz").write_bytes(gzip.compress(b"sex,note\n") + block * 20)
    with pytest.raises(ScoehrError, match=r"limit of 50\.0 MB, which is half of the memory limit of 100\.0 MB"):
        read_table(tmp_path / "large.csv.gz")
    (tmp_path / "small.csv.gz").write_bytes(gzip.compress(b"sex,note\n") + block * 4)
    assert len(read_table(tmp_path / "small.csv.gz")) == 400_000


@pytest.mark.parametrize("prefix", [b"", b"sex,note\nF,"])
def test_oversized_cell_is_rejected(tmp_path, prefix):
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(prefix) + gzip.compress(b"a" * (1 << 23)) * 5)
    with pytest.raises(ScoehrError, match="a cell is over the limit of 1,000,000 bytes"):
        read_table(tmp_path / "in.csv.gz")


def save_distant_cell(path, value):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet("ward")
        sheet.write_row(0, 0, ["sex", "age"])
        sheet.write_row(1, 0, ["F", 50])
        sheet.write(1_048_575, 16_000, value, workbook.add_format({"bold": True}))
    return path


def test_distant_cell_exceeds_sheet_limit(tmp_path):
    with pytest.raises(ScoehrError, match="'ward' spans 1,048,576 rows and 16,001 columns, and the limit is"):
        read_table(save_distant_cell(tmp_path / "in.xlsx", "x"))


def test_distant_empty_styled_cell_is_ignored(tmp_path):
    assert read_table(save_distant_cell(tmp_path / "in.xlsx", None)).to_pydict() == {"sex": ["F"], "age": [50]}


SUFFIXES = [".csv", ".csv.gz", ".parquet", ".xlsx", ".sav", ".zsav", ".dta", ".xpt"]
NUMERIC_TABLE = pa.table({"x": np.random.default_rng(0).random(20_000)})


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_full_disk_raises_write_error(tmp_path, suffix):
    (tmp_path / f"out{suffix}").symlink_to("/dev/full")
    with pytest.raises(ScoehrError, match=f"Cannot write out{suffix}: No space left on device"):
        write_table(NUMERIC_TABLE, tmp_path / f"out{suffix}")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_partial_write_raises_write_error(tmp_path, suffix):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, original_limits[1]))
    try:
        with pytest.raises(ScoehrError, match=f"Cannot write out{suffix}"):
            write_table(NUMERIC_TABLE, tmp_path / f"out{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.fixture
def cp1252_path(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"größe": rng.choice(["groß", "mäßig"], 200), "age": rng.integers(20, 90, 200)})
    frame.to_csv(tmp_path / "in.csv", index=False, encoding="cp1252")
    return tmp_path / "in.csv"


def test_python_api_accepts_encoding_and_schema_mapping(cp1252_path):
    schema = {"columns": {"age": {"kind": "count"}}}
    synthesizer = Synthesizer(TINY, quiet=True).fit(cp1252_path, schema, encoding="cp1252")
    assert synthesizer.schema.columns["age"].kind == "count"
    assert set(synthesizer.sample(100)["größe"]) == {"groß", "mäßig"}
    evaluation = evaluate(cp1252_path, train=cp1252_path, holdout=cp1252_path, schema=schema, encoding="cp1252")
    assert {column["name"] for column in evaluation.metrics["columns"]} == {"größe", "age"}


def test_evaluate_and_review_commands_accept_encoding(scoehr, cp1252_path, tmp_path):
    table_arguments = (cp1252_path, "--train", cp1252_path, "--encoding", "cp1252")
    scoehr("evaluate", *table_arguments, "--holdout", cp1252_path, "--out", tmp_path / "evaluation")
    assert "größe" in (tmp_path / "evaluation/report.html").read_text(encoding="utf-8")
    scoehr("review", "make", *table_arguments, "--records", 10, "--out", tmp_path / "review")
    assert "größe" in read_table(tmp_path / "review/workbooks/reviewer-1.xlsx")["Details"][0].as_py()
