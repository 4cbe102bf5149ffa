"""Tests of the roles that a declared analysis gives to a codec's features."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Config, ScoehrError
from scoehr.preprocessing.regressors import build_regressors

ROW_COUNT = 400


@pytest.fixture(scope="module")
def codec(fit_table):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"height": rng.normal(170, 9, ROW_COUNT), "weight": rng.normal(80, 12, ROW_COUNT)}).round(1)
    frame["bmi"] = (frame.weight / (frame.height / 100) ** 2).round(1)
    frame["died"] = rng.choice(["0.0", "1.0"], ROW_COUNT, p=[0.3, 0.7])
    frame["enrolled"] = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(0, 2000, ROW_COUNT), "D")
    frame["days"] = rng.integers(1, 300, ROW_COUNT)
    frame["ended"] = frame.enrolled + pd.to_timedelta(frame.days, "D")
    codes = ["I10", "E11.9", "J45.9", "N18.3", "I50.9"]
    frame["diagnoses"] = [";".join(rng.choice(codes, rng.integers(1, 4), replace=False)) for _ in range(ROW_COUNT)]
    return fit_table(frame, "columns: {died: {kind: category}}").codec


def get_feature_names(codec, role, **settings):
    return {
        (codec.gaussianized_columns if regressor.is_continuous else codec.token_columns)[regressor.column]
        for regressor in build_regressors(codec, Config(**settings))
        if regressor.role == role
    }


def test_computed_target_declares_its_inputs(codec):
    assert get_feature_names(codec, "outcome", target="bmi") == {"height", "weight"}


def test_time_that_is_computed_from_dates_declares_their_offset(codec):
    assert "days" in codec.transform_pipeline.transform_by_column
    [name] = get_feature_names(codec, "time", target="died", time="days")
    assert name.startswith("ended")


def test_target_value_matches_a_label_with_the_same_number(codec):
    [outcome] = [regressor for regressor in build_regressors(codec, Config(target="died=1")) if regressor.role]
    assert codec.column_encoders["died"].labels[outcome.values.argmax()] == "1.0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "ended"}, "must be a numeric column of durations"),
        ({"time": "diagnoses"}, "must be a numeric column of durations"),
        ({"covariates": ["diagnoses"]}, "is a code list"),
        ({"target": "died=7"}, "matches no patient"),
    ],
)
def test_unsuitable_column_is_refused(codec, settings, message):
    with pytest.raises(ScoehrError, match=message):
        build_regressors(codec, Config(**{"target": "died"} | settings))
