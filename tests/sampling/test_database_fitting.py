"""What the fit of a small database accepts and stores."""

import numpy as np
import pandas as pd
import pytest

from scoehr import ScoehrError, Synthesizer
from scoehr.training.calibration import pipeline
from tiny import TINY


@pytest.fixture(autouse=True)
def skip_calibration(monkeypatch):
    monkeypatch.setattr(pipeline, "CALIBRATION_STEPS", ())


@pytest.fixture
def tables():
    rng = np.random.default_rng(0)
    patients = pd.DataFrame({"patient_id": 4000 + 7 * np.arange(80), "age": rng.integers(20, 90, 80)})
    labs = pd.DataFrame({"patient_id": patients["patient_id"].repeat(6).to_numpy(), "day": np.tile(range(6), 80)})
    labs["test"] = rng.choice(["creatinine", "sodium", "glucose"], len(labs))
    means = labs["test"].map({"creatinine": 1, "sodium": 140, "glucose": 30})
    labs["value"] = (means * rng.normal(1, 0.1, len(labs))).round(2)
    return {"patients": patients.assign(died=rng.random(80) < 0.4), "labs": labs}


def test_saved_notes_have_no_row_count_below_k(tables, tmp_path):
    labs = tables["labs"]
    labs.loc[:1, "patient_id"] = 1
    labs.loc[10:12, "test"] = "unobtainium"
    Synthesizer(TINY, quiet=True).fit(tables).save(tmp_path / "model")
    stored_text = (tmp_path / "model" / "model.json").read_text()
    assert "has fewer than 5 rows whose 'patient_id'" in stored_text
    assert "Not learned: fewer than 5 rows with a 'test'" in stored_text
    assert [text for text in (" 2 rows", " 3 rows") if text in stored_text] == []


def test_covariate_may_be_a_statistic_of_a_child_table(tables):
    covariates = ["age", "labs.value[creatinine]: mean"]
    model = Synthesizer(TINY, quiet=True, target="died", covariates=covariates).fit(tables)
    metadata = model.database_artifact.metadata
    assert metadata.config.covariates == covariates
    assert metadata.table_metadata["patients"].config.covariates == ["age"]
    with pytest.raises(ScoehrError, match="--covariates"):
        Synthesizer(TINY, quiet=True, target="died", covariates=["labs.value[urea]: mean"]).fit(tables)


def test_long_table_is_imputed_with_the_schema_that_the_error_names(tables):
    table = tables["labs"].merge(tables["patients"])
    incomplete = table.head(6).assign(value=np.nan)
    split_model = Synthesizer(TINY, quiet=True).fit(table)
    with pytest.raises(ScoehrError, match=r"Add `visits: \{\}` to the schema"):
        split_model.impute(incomplete)
    with pytest.raises(ScoehrError, match=r"Add `visits: \{\}` to the schema"):
        split_model.sample(given=table[["age"]].head(6))
    model = Synthesizer(TINY, quiet=True).fit(table, {"visits": {}})
    assert model.impute(incomplete)["value"].notna().all()
    assert set(model.sample(given=table[["age"]].head(1))["age"]) == {table["age"][0]}


def test_stated_rule_across_the_levels_of_a_long_table_is_reported(tables):
    schema = {"rules": [{"rule": "order", "columns": ["day", "age"]}]}
    model = Synthesizer(TINY, quiet=True).fit(tables["labs"].merge(tables["patients"]), schema)
    assert "The 'order' rule on 'day', 'age' is not enforced" in " ".join(model.database_artifact.metadata.notes)
