"""The privacy tests flag a trained model that has memorized its patients."""

import pandas as pd

from scoehr import Synthesizer
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.evaluation import quality


def test_overfitted_model_is_flagged():
    cohort = simulate_emergency_visits(400).drop(columns=["patient_id", "arrived", "left"])
    train = cohort[:200]
    holdout = cohort[200:]
    # Without a patient key, duplicated rows also enter the validation set, so early stopping never triggers.
    config = {
        "autoencoder": {"steps": 300, "dropout": 0, "batch_size": 128},
        "score": {"steps": 150, "batch_size": 128},
    }
    synthesizer = Synthesizer(config, quiet=True).fit(pd.concat([train] * 8), {"patient_key": None})
    synthetic = synthesizer.sample(1000, seed=0)
    assert quality(synthetic, train=train, validation=holdout).memorises is True
