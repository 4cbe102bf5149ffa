"""Tests of behavior that is common to all commands."""

import re
import subprocess
import sys

import pytest


def test_cli_import_defers_heavy_libraries():
    script = "import sys, scoehr.cli; print(*{'torch', 'ray', 'pandas', 'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_existing_output_is_kept_without_overwrite(scoehr, tmp_path):
    path = tmp_path / "cohort.csv"
    path.write_text("user data")
    outcome = scoehr("simulate", "--out", path, "--rows", 30)
    assert (outcome.code, path.read_text()) == (1, "user data")
    assert "--overwrite" in outcome.err
    assert scoehr("simulate", "--out", path, "--rows", 30, "--overwrite").code == 0
    assert len(path.read_text().splitlines()) == 31


@pytest.mark.parametrize("command", ["prepare codes", "prepare mimic", "review score"])
def test_help_contains_no_function_names(scoehr, command):
    outcome = scoehr(*command.split(), "--help")
    assert outcome.code == 0
    assert not re.search(r"run_\w+", outcome.out)
