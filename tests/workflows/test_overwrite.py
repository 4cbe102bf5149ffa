"""Overwriting an output directory replaces the command's own files and keeps the user's, at any depth."""

import json

import pytest

from scoehr.common.errors import ScoehrError
from scoehr.common.storage import stage_output
from scoehr.workflows.release_files import list_previous_outputs

USER_FILES = {"notes.txt": "user", "release/approval.txt": "user", "release/synthetic.R": "user", "model/a/b": "user"}
PREVIOUS_RUN_FILES = {
    "metrics.json": "{}",
    "model/model.json": "old",
    "release/synthetic.csv": "old",
    "release/report.html": "old",
}


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


def overwrite_run(directory, contents):
    with stage_output(directory, True, "metrics.json", list_previous_outputs(directory)) as staging_path:
        write_files(staging_path, contents)


@pytest.mark.parametrize("names", [["release/synthetic.parquet", "release/report.html"], ["report.html"]])
def test_overwrite_removes_only_previous_outputs(tmp_path, names):
    write_files(tmp_path / "out", PREVIOUS_RUN_FILES | USER_FILES)
    new_files = dict.fromkeys(["metrics.json", "model/model.json", *names], "new")
    overwrite_run(tmp_path / "out", new_files)
    assert read_files(tmp_path / "out") == new_files | USER_FILES


def test_overwrite_keeps_user_copy_in_another_format(tmp_path):
    metrics = json.dumps({"provenance": {"release_file": "synthetic.csv"}})
    write_files(tmp_path / "out", PREVIOUS_RUN_FILES | {"metrics.json": metrics, "release/synthetic.xlsx": "user"})
    overwrite_run(tmp_path / "out", {"metrics.json": "new"})
    assert read_files(tmp_path / "out/release") == {"synthetic.xlsx": "user"}


def test_overwrite_removes_empty_release_directory(tmp_path):
    write_files(tmp_path / "out", PREVIOUS_RUN_FILES)
    overwrite_run(tmp_path / "out", {"metrics.json": "new"})
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["metrics.json"]


def test_overwrite_rejects_directory_named_like_output_file(tmp_path):
    existing_files = PREVIOUS_RUN_FILES | {"report.html/figure.png": "user"}
    write_files(tmp_path / "out", existing_files)
    with pytest.raises(ScoehrError, match=r"report\.html is not an earlier output"):
        overwrite_run(tmp_path / "out", {"metrics.json": "new", "report.html": "new"})
    assert read_files(tmp_path / "out") == existing_files
