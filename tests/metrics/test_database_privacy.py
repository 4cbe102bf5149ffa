"""The privacy tests of a database flag copied patients, series and keys, and pass new real patients."""

from functools import cache

import numpy as np
import pytest

from database_samples import attach_labs, get_part, mix_in_copies, replace_keys, select_patients
from scoehr.config.root import Config
from scoehr.datasets.simulated_database import LAB_ITEMS, SIMULATED_DATABASE_SCHEMA
from scoehr.io.database import load_database
from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.database.suite import compute_database_privacy
from scoehr.preprocessing.database import prepare_database


@cache
def prepare_train():
    return prepare_database(get_part("train"), SIMULATED_DATABASE_SCHEMA, Config())


def run_attacks(synthetic, holdout=None):
    train = prepare_train()
    holdout_tables = load_database(holdout or get_part("holdout")).tables
    context = DatabaseContext.from_tables(
        load_database(synthetic).tables, train.tables, holdout_tables, train.schema, 5, 0
    )
    return compute_database_privacy(context)


def get_flagged_names(results):
    return {name for name, test in results["tests"].items() if test["status"] == "flagged"}


def test_new_real_patients_pass():
    results = run_attacks(replace_keys(get_part("fresh")))
    assert results["status"] == "passed"
    assert {"membership_auc", "child_membership", "copied_series", "reused_keys"} <= results["tests"].keys()


def test_a_copy_under_new_keys_is_flagged_by_every_test_but_that_of_keys():
    results = run_attacks(replace_keys(get_part("train")))
    assert get_flagged_names(results) == results["tests"].keys() - {"reused_keys"}


def test_five_percent_of_copied_patients_are_flagged():
    assert {"unique_copies", "copied_series"} <= get_flagged_names(run_attacks(mix_in_copies(0.05)))


@pytest.mark.parametrize("fraction", [0.05, 1])
def test_series_that_are_copied_to_new_parents_and_times_are_flagged(fraction):
    synthetic = attach_labs(replace_keys(get_part("fresh")), get_part("train"), fraction)
    synthetic["labs"] = synthetic["labs"].sample(frac=1, random_state=0).reset_index(drop=True)
    flagged_names = get_flagged_names(run_attacks(synthetic))
    assert "copied_series" in flagged_names
    assert "exact_copies" not in flagged_names


def test_noisy_copies_of_series_are_flagged_by_their_distance():
    synthetic = attach_labs(replace_keys(get_part("fresh")), get_part("train"))
    labs = synthetic["labs"]
    deviations = labs.test.map({item: parameters[1] for item, parameters in LAB_ITEMS.items()})
    labs["value"] += 0.05 * deviations * np.random.default_rng(0).normal(size=len(labs))
    flagged_names = get_flagged_names(run_attacks(synthetic))
    assert "child_membership" in flagged_names
    assert "copied_series" not in flagged_names


def test_copied_series_without_a_parent_are_flagged():
    synthetic = replace_keys(get_part("fresh"))
    synthetic["labs"] = replace_keys(get_part("train"), 9_000_000)["labs"]
    assert "copied_series" in get_flagged_names(run_attacks(synthetic))


def test_real_keys_of_a_child_table_are_flagged():
    synthetic = replace_keys(get_part("fresh"))
    real_keys = dict(zip(synthetic["stays"].stay_id[:200], get_part("train")["stays"].stay_id, strict=False))
    for name in ("stays", "labs", "diagnoses"):
        synthetic[name]["stay_id"] = synthetic[name].stay_id.replace(real_keys)
    assert get_flagged_names(run_attacks(synthetic)) == {"reused_keys"}


def test_a_small_holdout_is_inconclusive():
    holdout = get_part("holdout")
    results = run_attacks(get_part("fresh"), select_patients(holdout, holdout["patients"].patient_id[:50]))
    assert {test["status"] for test in results["tests"].values()} == {"inconclusive"}


def test_patients_of_the_training_database_are_not_controls():
    results = run_attacks(replace_keys(get_part("train")), get_part("train"))
    assert (results["status"], results["patients_a_side"]) == ("inconclusive", 0)
