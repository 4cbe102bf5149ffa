"""No generated row follows a death. This must hold for any weights, so the models are tiny."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.config.root import Config
from scoehr.preprocessing.database import prepare_database
from scoehr.preprocessing.relational.time_limits import find_time_limits
from scoehr.training.calibration import pipeline
from tiny import TINY

PATIENT_COUNT = 150


@pytest.fixture(autouse=True)
def skip_calibration(monkeypatch):
    monkeypatch.setattr(pipeline, "CALIBRATION_STEPS", ())


@pytest.fixture
def tables():
    """A third of the patients have a date of death. Half of those die in their last stay, which starts on that day."""
    rng = np.random.default_rng(0)
    patient_ids = 4000 + 7 * np.arange(PATIENT_COUNT)
    stays = pd.DataFrame({"patient_id": patient_ids.repeat(rng.integers(1, 6, PATIENT_COUNT))})
    days = pd.Series(rng.integers(5, 200, len(stays))).groupby(stays["patient_id"]).cumsum()
    days += stays["patient_id"].map(dict(zip(patient_ids, rng.integers(3000, size=PATIENT_COUNT), strict=True)))
    minutes = 1440 * days + rng.integers(60, 600, len(stays))
    stays["admitted"] = pd.Timestamp("2010-01-01") + pd.to_timedelta(minutes, "min")
    stays["discharged"] = stays["admitted"] + pd.to_timedelta(rng.integers(60, 600, len(stays)), "min")
    last_stays = stays.drop_duplicates("patient_id", keep="last")
    groups = np.arange(PATIENT_COUNT) % 6
    stays["deathtime"] = last_stays["discharged"][groups == 0]
    survival_times = pd.to_timedelta(np.where(groups == 0, 0, rng.integers(1, 300, PATIENT_COUNT)), "D")
    death_dates = (last_stays["discharged"] + survival_times).dt.normalize().where(groups < 2)
    patients = pd.DataFrame({"patient_id": patient_ids, "age": rng.integers(20, 90, PATIENT_COUNT)})
    return {"patients": patients.assign(dod=death_dates.dt.strftime("%Y-%m-%d").to_numpy()), "stays": stays}


def sample_database(tables):
    return Synthesizer(TINY, quiet=True).fit(tables).sample(patients=300, seed=1)


def assert_no_stay_follows(stays, death_dates):
    stays = stays.merge(death_dates.dropna())
    assert len(stays) > 50
    for name in ("admitted", "discharged", "deathtime"):
        assert not (stays[name].dt.normalize() > pd.to_datetime(stays["dod"])).any(), name


def test_no_stay_follows_the_parents_date_of_death_or_a_stays_time_of_death(tables):
    output = sample_database(tables)
    stays = output["stays"]
    assert_no_stay_follows(stays, output["patients"])
    assert stays["deathtime"].notna().sum() > 10
    assert stays["deathtime"][stays.duplicated("patient_id", keep="last")].isna().all()


def test_no_stay_follows_a_date_in_a_table_of_deaths(tables):
    tables["deaths"] = tables["patients"][["patient_id", "dod"]].dropna()
    tables["patients"] = tables["patients"].drop(columns="dod")
    output = sample_database(tables)
    assert_no_stay_follows(output["stays"], output["deaths"])


def test_sparse_date_is_a_limit_only_if_no_real_row_follows_it(tables):
    patients = tables["patients"].rename(columns={"dod": "moved_away"})
    tables["patients"] = patients.assign(vaccinated=patients["moved_away"].to_numpy()[::-1])
    limits = find_time_limits(prepare_database(tables, None, Config()), k=5)
    assert [(limit.table, limit.column) for limit in limits["stays"]] == [("patients", "moved_away")]


def test_death_item_ends_the_series_of_a_long_table(tables):
    rng = np.random.default_rng(0)
    patients = tables["patients"].drop(columns="dod")
    events = pd.DataFrame({"patient_id": patients["patient_id"].repeat(6).to_numpy()})
    events["day"] = events.groupby("patient_id").cumcount()
    is_death = (events["day"] == 5) & (events["patient_id"] % 2 == 0)
    events["item"] = np.where(is_death, "death", rng.choice(["sodium", "glucose"], len(events)))
    events["value"] = (events["item"].map({"death": 1, "sodium": 140, "glucose": 30}) * rng.gamma(99, 0.01, 900)).round(
        2
    )
    output = sample_database({"patients": patients, "events": events})["events"]
    death_days = output["patient_id"].map(output[output["item"] == "death"].groupby("patient_id")["day"].min())
    assert death_days.notna().sum() > 20
    assert not (output["day"] > death_days).any()
