import os

import pytest

from scoehr import Synthesizer
from scoehr.datasets.simulated import simulate_emergency_visits
from tiny import TINY


@pytest.fixture(scope="package")
def two_workers():
    """The compute settings of one embedded Ray that all of these tests share, since it is slow to start."""
    if (os.cpu_count() or 1) < 2:
        pytest.skip("two workers need two CPUs")
    import ray

    from scoehr.cluster.runtime import connect_to_ray

    connect_to_ray(None)
    yield {"workers": 2, "device": "cpu"}
    ray.shutdown()


@pytest.fixture(scope="package")
def real_table():
    return simulate_emergency_visits(600)


@pytest.fixture(scope="package")
def tiny_config():
    return TINY | {"compute": {"device": "cpu"}}


@pytest.fixture(scope="package")
def model_directory(real_table, tiny_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("integration") / "model"
    Synthesizer(tiny_config, quiet=True).fit(real_table).save(directory)
    return directory


@pytest.fixture
def fit_arguments(real_table, tmp_path):
    """The data and config arguments of a command that trains a tiny model."""
    real_table.to_parquet(tmp_path / "real.parquet")
    (tmp_path / "tiny.yaml").write_text(str(TINY | {"score": TINY["score"] | {"steps": 96}}))
    return tmp_path / "real.parquet", "--config", tmp_path / "tiny.yaml"
