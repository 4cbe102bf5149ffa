"""A trained model reproduces the visit-to-visit dynamics of the simulated clinic."""

import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.datasets.simulated import simulate_clinic_visits


def test_simulated_disease_progression_is_recovered():
    config = {
        "autoencoder": {"steps": 350, "width": 48, "memory": 64},
        "score": {"steps": 600, "width": 64, "batch_size": 256},
    }
    synthetic = Synthesizer(config, quiet=True).fit(simulate_clinic_visits(2500)).sample(8000)
    is_later_visit = synthetic.patient_id.duplicated()
    previous_visits = synthetic.shift()[is_later_visit]
    next_visits = synthetic[is_later_visit]
    median_interval_days = (
        (pd.to_datetime(next_visits.admitted) - pd.to_datetime(previous_visits.discharged))
        .dt.days.groupby(previous_visits.stage)
        .median()
    )
    had_heart_failure = previous_visits.diagnoses.str.contains("I50.9")
    has_heart_failure = next_visits.diagnoses.str.contains("I50.9")

    assert len(next_visits) / (synthetic.outcome == "home").sum() == pytest.approx(0.65, abs=0.04)
    assert (next_visits.stage > previous_visits.stage)[previous_visits.stage < 4].mean() == pytest.approx(0.3, abs=0.05)
    assert (next_visits.egfr - previous_visits.egfr).mean() == pytest.approx(-4, abs=1)
    assert median_interval_days.tolist() == pytest.approx([160, 80, 40, 20], rel=0.25)
    assert has_heart_failure[had_heart_failure].mean() > 0.8 and has_heart_failure[~had_heart_failure].mean() < 0.1
