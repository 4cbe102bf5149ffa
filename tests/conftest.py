import os
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from scoehr import cli
from scoehr.common import seeding

pytest_plugins = ["table_fixtures"]

# Set before torch is imported. Under CPU contention, its thread synchronization slows small models.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# No test, and no Ray worker that one starts, may ask the EC2 metadata service for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def real_data():
    data_directory = Path(os.environ.get("SCOEHR_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not data_directory.is_dir():
        pytest.skip("the real tables are absent: set SCOEHR_DATA to their directory")
    return data_directory


@pytest.fixture(autouse=True, scope="session")
def entropy_source():
    """Replace the entropy of unseeded sampling calls, so that statistical tests are deterministic."""
    generator = random.Random(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seeding, "secrets", SimpleNamespace(randbits=generator.getrandbits))
        yield generator


@pytest.fixture(autouse=True)
def reset_entropy_source(entropy_source):
    entropy_source.seed(1)


@dataclass
class CommandResult:
    code: int
    out: str
    err: str


@pytest.fixture
def scoehr(monkeypatch, capsys):
    """Run the command line in this process, which saves importing torch again."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["scoehr", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command
