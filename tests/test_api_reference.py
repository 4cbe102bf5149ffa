"""docs/api.md against the signatures and docstrings from which it is generated."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import scoehr

GENERATOR_PATH = Path(__file__).parents[1] / "scripts" / "generate_api_reference.py"


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(GENERATOR_PATH)))


def test_api_reference_is_current(generator):
    actual = generator.OUTPUT_PATH.read_text(encoding="utf-8")
    assert actual.splitlines() == generator.render_api_reference().splitlines(), "docs/api.md is stale: run `make docs`"


def test_api_reference_covers_every_export(generator):
    reference = generator.render_api_reference()
    exported_names = set(scoehr.__all__) - {"__version__"}
    assert {name for name in exported_names if f"`from scoehr import {name}`" not in reference} == set()
