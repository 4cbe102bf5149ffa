"""Parts of one simulated database, and generators under test that are built from them."""

from functools import cache

import numpy as np
import pandas as pd

from scoehr.datasets.simulated_database import simulate_database

KEY_NAMES = ("patient_id", "stay_id")
PART_SIZES = {"train": 900, "holdout": 500, "fresh": 900}


def select_patients(database, patient_ids):
    stay_ids = database["stays"].stay_id[database["stays"].patient_id.isin(patient_ids)]
    tables = {name: table for name, table in database.items() if name != "diagnoses"}
    tables = {
        name: table[table.patient_id.isin(patient_ids)] if "patient_id" in table else table
        for name, table in tables.items()
    }
    tables["diagnoses"] = database["diagnoses"][database["diagnoses"].stay_id.isin(stay_ids)]
    return {name: table.reset_index(drop=True) for name, table in tables.items()}


@cache
def _split_database():
    database = simulate_database(sum(PART_SIZES.values()), seed=3)
    patient_ids = np.random.default_rng(0).permutation(database["patients"].patient_id)
    parts = np.split(patient_ids, np.cumsum(list(PART_SIZES.values()))[:-1])
    return {name: select_patients(database, part) for name, part in zip(PART_SIZES, parts, strict=True)}


def get_part(name):
    return {table_name: table.copy() for table_name, table in _split_database()[name].items()}


def replace_keys(database, offset=7_000_000):
    return {
        name: table.assign(**{key: table[key] + offset for key in KEY_NAMES if key in table})
        for name, table in database.items()
    }


def mix_in_copies(fraction):
    """Return fresh patients and `fraction` of the training patients, all under new keys."""
    train = get_part("train")
    copies = select_patients(train, train["patients"].patient_id.sample(frac=fraction, random_state=0))
    fresh = get_part("fresh")
    tables = {name: pd.concat([fresh[name], copies[name]], ignore_index=True) for name in fresh if name != "wards"}
    return replace_keys(tables | {"wards": fresh["wards"]})


def attach_labs(database, source, fraction=1.0):
    """Give `fraction` of the stays of `database` the laboratory series of a random stay of `source`."""
    count = int(fraction * min(len(database["stays"]), len(source["stays"])))
    donors = source["stays"].sample(count, random_state=1).set_index("stay_id")
    recipients = database["stays"].sample(count, random_state=2).set_axis(donors.index)
    labs = source["labs"][source["labs"].stay_id.isin(donors.index)]
    labs = labs.assign(
        charttime=labs.charttime + labs.stay_id.map(recipients.admitted - donors.admitted),
        patient_id=labs.stay_id.map(recipients.patient_id),
        stay_id=labs.stay_id.map(recipients.stay_id),
    )
    kept_labs = database["labs"][~database["labs"].stay_id.isin(recipients.stay_id)]
    return database | {"labs": pd.concat([kept_labs, labs], ignore_index=True)}
