import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.datasets.simulated import simulate_emergency_visits
from tiny import TINY

MODELED_COLUMNS = ["age", "sex", "pregnant", "diabetes", "hypertension", "heart_failure", "complaint", "systolic"]
MODELED_COLUMNS += ["temperature", "lactate_tested", "lactate", "admitted"]


@pytest.fixture(scope="package")
def reference_table():
    return simulate_emergency_visits(200_000, seed=1)[MODELED_COLUMNS]


@pytest.fixture(scope="package")
def trained_synthesizer():
    """A model that is accurate enough to compare with the simulation's conditional means."""
    config = {"autoencoder": {"steps": 400, "memory": 64, "width": 64}, "score": {"steps": 400, "width": 64}}
    return Synthesizer(config, sampler={"steps": 4}, quiet=True).fit(simulate_emergency_visits(12_000)[MODELED_COLUMNS])


@pytest.fixture(scope="package")
def mixed_type_table():
    """A table with every column type that is transformed into several features, or is not modeled."""
    rng = np.random.default_rng(0)
    table = simulate_emergency_visits(1500)
    codes = np.array(["I10", "E11.9", "I50.9", "I50.1", "J44.9", "N18.3", "F32.9", "K21.9"])
    return table[["patient_id", "arrived", "left", "age", "sex", "pregnant", "triage", "heart_rate"]].assign(
        band=pd.cut(table["age"], [0, 39, 64, 200], labels=["young", "middle", "old"]).astype(str),
        codes=[";".join(rng.choice(codes, rng.integers(1, 5), replace=False)) for _ in range(len(table))],
        site=pd.Categorical(["Unique"] * 2 + [*rng.choice(["North", "South", "A, B"], len(table) - 2)]),
        insured=rng.random(len(table)) < 0.7,
    )


@pytest.fixture(scope="package")
def undertrained_synthesizer(mixed_type_table):
    return Synthesizer(TINY, quiet=True).fit(mixed_type_table)


@pytest.fixture(scope="package")
def saved_model_path(undertrained_synthesizer, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("conditional") / "model"
    undertrained_synthesizer.save(model_directory)
    return model_directory
