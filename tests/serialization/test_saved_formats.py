"""Models, schemas and configs of every format load completely. Never regenerate a released format's files.

Each model was trained briefly on simulated patients. The Parquet files hold its output for seed 1 when it was saved.
"""

from pathlib import Path

import pandas as pd
import pytest
import yaml

from scoehr import Config, Schema, Synthesizer
from scoehr.serialization.artifact import FORMAT_VERSION

SAVED = Path(__file__).parents[1] / "saved"
ALL_MODELS = pytest.mark.parametrize(
    "directory", sorted(SAVED.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
# Another processor can round a logit differently, which changes a few rows. Another seed changes over 30% of cells.
MIN_EQUAL_FRACTION = 0.95


def load_model(directory):
    return Synthesizer.load(directory, quiet=True, compute={"device": "cpu"})


def assert_same_rows(actual, expected):
    assert actual.dtypes.equals(expected.dtypes)
    equal_fractions = (actual.map(str) == expected.map(str)).mean()
    assert equal_fractions[equal_fractions < MIN_EQUAL_FRACTION].to_dict() == {}


def contains_fields(actual, expected):
    """A later release may add fields, but may not lose or change one."""
    if isinstance(expected, dict):
        return all(name in actual and contains_fields(actual[name], value) for name, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains_fields, actual, expected))
    return actual == expected


def test_every_format_has_fixtures():
    expected = {f"format_{version}" for version in range(1, FORMAT_VERSION + 1)}
    assert {directory.name for directory in SAVED.iterdir()} == expected


@ALL_MODELS
def test_saved_model_reproduces_its_sample(directory):
    expected = pd.read_parquet(directory / "sample.parquet")
    assert_same_rows(load_model(directory).sample(len(expected), seed=1), expected)


@ALL_MODELS
def test_migrated_model_survives_saving_again(directory, tmp_path):
    model = load_model(directory)
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").artifact == model.artifact


def test_format_1_model_reproduces_its_cohort():
    directory = SAVED / "format_1" / "inpatient"
    cohort = load_model(directory).sample(100, seed=1, where=["drug_a=1", "weight>85"])
    assert_same_rows(cohort, pd.read_parquet(directory / "cohort.parquet"))


def test_format_1_model_reproduces_its_imputation():
    directory = SAVED / "format_1" / "inpatient"
    imputed = load_model(directory).impute(pd.read_parquet(directory / "partial.parquet"), seed=1)
    assert_same_rows(imputed, pd.read_parquet(directory / "imputed.parquet"))


@pytest.mark.parametrize("name", ["clinic", "emergency"])
def test_format_1_identifiers_change_only_in_unseeded_calls(name):
    expected = pd.read_parquet(SAVED / "format_1" / name / "sample.parquet")
    model = load_model(SAVED / "format_1" / name)
    assert model.sample(len(expected), seed=1).patient_id[0] == expected.patient_id[0]
    first_ids = model.sample(50).patient_id
    assert first_ids.min() >= model.schema.columns["patient_id"].start
    assert not first_ids.isin(model.sample(50).patient_id).any()


@ALL_MODELS
@pytest.mark.parametrize(("model_class", "filename"), [(Schema, "schema.yaml"), (Config, "config.yaml")])
def test_saved_schema_and_config_keep_every_field(directory, model_class, filename):
    text = (directory / filename).read_text()
    assert contains_fields(model_class.from_yaml(text, filename).model_dump(mode="json"), yaml.safe_load(text))


def test_saved_database_model_reproduces_its_sample():
    directory = SAVED.with_name("saved_databases") / "format_3"
    tables = load_model(directory).sample(patients=40, seed=1)
    assert_same_rows(tables["patients"], pd.read_parquet(directory / "patients.parquet"))
    # A different rounding changes the rest of one patient's series, so the rows are matched and not aligned.
    expected_labs = pd.read_parquet(directory / "labs.parquet")
    assert len(expected_labs.merge(tables["labs"].drop_duplicates())) >= 0.8 * len(expected_labs)
