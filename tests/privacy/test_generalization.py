"""The age cap and date truncation apply to the real table and hold in samples."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr import Synthesizer
from scoehr.common.errors import ScoehrError
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.dataframes import convert_arrow_to_frame, convert_frame_to_arrow
from scoehr.privacy.generalization import generalize_table
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema
from tiny import TINY

ROW_COUNT = 900


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generalize_frame(columns, schema_yaml="", **privacy):
    table = convert_frame_to_arrow(pd.DataFrame(columns))
    schema = infer_schema(table, Schema.from_yaml(schema_yaml, "schema.yaml"))
    return generalize_table(table, schema, PrivacyConfig(**privacy))


def sample_frame(table, schema, **privacy):
    return Synthesizer(quiet=True, privacy=privacy, **TINY).fit(table, schema=schema).sample(1500, seed=0)


def sample_dates(rng, start, span_days, size=ROW_COUNT):
    return pd.Series(pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, span_days, size), "D"))


def compute_ages(born, dates):
    return dates.dt.year - born.dt.year - (dates.dt.strftime("%m%d") < born.dt.strftime("%m%d"))


@pytest.fixture
def visits(rng):
    patient_ids = np.arange(ROW_COUNT) // 3
    born = sample_dates(rng, "1915-01-01", 15_000)[patient_ids].reset_index(drop=True)
    admitted = sample_dates(rng, "2015-01-01", 2500)[patient_ids].reset_index(drop=True)
    admitted += pd.to_timedelta(np.arange(ROW_COUNT) % 3 * 60 + rng.integers(0, 30, ROW_COUNT), "D")
    stays = rng.integers(1, 20, ROW_COUNT)
    columns = {"patient_id": patient_ids, "dob": born, "admitted": admitted, "stay": stays}
    discharged = admitted + pd.to_timedelta(stays, "D")
    return pd.DataFrame(columns).assign(discharged=discharged, age=compute_ages(born, admitted))


def test_default_config_changes_nothing(visits):
    table = convert_frame_to_arrow(visits)
    schema = infer_schema(table)
    assert generalize_table(table, schema, PrivacyConfig()) == (table, schema)


@pytest.mark.parametrize(
    ("name", "real", "expected"),
    [
        ("age", [18, 89, 90, 91, 104], [18, 89, 90, 90, 90]),
        ("AgeAtVisit", [18.5, 89.9, 90.2, 300.0, None], [18.5, 89.9, 90, 90, None]),
        ("age", ["18", "45", "89", "> 89", "95", "?"], ["18", "45", "89", "90", "90", "?"]),
        ("age_months", [200, 1079, 1200], [200, 1079, 1080]),
        ("age", [*range(20, 50), 95, 999], [*range(20, 50), 90, 999]),
        ("age", ["[80-90)", "[90-100)", "100+", "<95", "Unknown"], ["[80-90)", "90+", "90+", "<95", "Unknown"]),
        ("age", ["95 days", "89 years", "95 years"], ["95 days", "89 years", "90+"]),
    ],
)
def test_ages_are_capped_in_their_own_type(name, real, expected):
    table, _ = generalize_frame({name: real * 20, "dosage": 100, "gestational_age": 280}, age_cap=90)
    assert table[name].to_pylist() == expected * 20
    assert table.slice(0, 1).drop_columns(name).to_pylist() == [{"dosage": 100, "gestational_age": 280}]


def test_categorical_age_drops_categories_above_cap():
    table, _ = generalize_frame({"age": pd.Categorical([70, 80, 93, 97] * 20)}, age_cap=90)
    assert convert_arrow_to_frame(table).age.cat.categories.tolist() == [70, 80, 90]


def test_schema_declares_which_columns_are_ages():
    schema_yaml = "columns: {x: {kind: continuous, age: true}, age: {kind: continuous, age: false}}"
    table, _ = generalize_frame({"x": [50, 95] * 20, "age": [50, 95] * 20}, schema_yaml, age_cap=90)
    assert convert_arrow_to_frame(table).max().tolist() == [90, 95]


@pytest.mark.parametrize(("name", "message"), [("weight", "no column is named like an age"), ("age", "not in years")])
def test_age_cap_requires_age_column_in_years(rng, name, message):
    with pytest.raises(ScoehrError, match=message):
        generalize_frame({name: rng.normal(20_000, 3000, 100)}, age_cap=90)


@pytest.mark.parametrize("clip_extremes", [True, False])
@pytest.mark.parametrize("stride", [1, 3])
def test_sampled_ages_and_births_respect_cap(visits, stride, clip_extremes):
    real = visits[::stride].reset_index(drop=True)
    table, schema = generalize_frame(real, age_cap=90)
    capped = convert_arrow_to_frame(table)
    is_young = compute_ages(real.dob, real.discharged).groupby(real.patient_id).transform("max") < 90
    pd.testing.assert_frame_equal(capped[is_young], real[is_young])
    assert capped.groupby("patient_id").dob.nunique().max() == 1
    for frame in (capped, sample_frame(table, schema, clip_extremes=clip_extremes)):
        assert frame.age.max() == 90
        assert compute_ages(frame.dob, frame.discharged).max() == 90


def test_birth_year_is_capped(visits):
    real = {"year_of_birth": visits.dob.dt.year, "admitted": visits.admitted}
    synthetic = sample_frame(*generalize_frame(real, age_cap=90))
    assert (synthetic.admitted.dt.year - synthetic.year_of_birth).max() == 90


@pytest.mark.parametrize("precision", ["month", "year"])
@pytest.mark.parametrize("stride", [1, 3])
def test_sampled_dates_are_truncated_and_ordered(visits, rng, precision, stride):
    real = visits.assign(
        discharged=visits.discharged.dt.strftime("%d/%m/%Y"),
        admitted=(visits.admitted + pd.Timedelta("23h")).dt.tz_localize("America/New_York"),
        died=sample_dates(rng, "2024-01-01", 900).where(visits.index < 30),
    )[::stride]
    table, schema = generalize_frame(real.reset_index(drop=True), date_precision=precision, age_cap=90)
    synthetic = sample_frame(table, schema)
    assert synthetic.admitted.dtype == real.admitted.dtype
    admitted = synthetic.admitted.dt.tz_localize(None)
    discharged = pd.to_datetime(synthetic.discharged, format="%d/%m/%Y")
    dates = pd.concat([admitted, discharged, synthetic.dob, synthetic.died.dropna()])
    assert (dates == dates.dt.to_period(precision[0].upper()).dt.start_time).all()
    assert (admitted <= discharged).all()
    assert (admitted == discharged).mean() > 0.5
    assert not (admitted.groupby(synthetic.patient_id).diff() < pd.Timedelta(0)).any()
    assert synthetic.stay.mean() == pytest.approx(real.stay.mean(), abs=2)
    assert compute_ages(synthetic.dob, discharged).max() <= 90


def test_truncation_keeps_formats_sentinels_and_times(rng):
    days = sample_dates(rng, "2019-01-01", 1400)
    is_open = rng.random(ROW_COUNT) < 0.3

    def format_columns(dates):
        return {
            "start_date": (dates - pd.Timestamp("1899-12-30")).dt.days,
            "end_date": dates.dt.strftime("%Y-%m-%d").mask(is_open, "9999-12-31"),
            "billed": dates.dt.strftime("%Y%m%d").astype(int),
            "clock": [f"{minute // 60:02}:{minute % 60:02}" for minute in range(ROW_COUNT)],
        }

    table, _ = generalize_frame(format_columns(days), date_precision="month")
    expected = pd.DataFrame(format_columns(days.dt.to_period("M").dt.start_time))
    pd.testing.assert_frame_equal(convert_arrow_to_frame(table), expected)


def test_visit_order_and_unlisted_columns_survive_truncation(visits):
    table = convert_frame_to_arrow(visits.sample(frac=1, random_state=0).reset_index(drop=True))
    schema = infer_schema(table)
    table = table.append_column("exact", table["admitted"])
    privacy = PrivacyConfig(date_precision="year", age_cap=90)
    generalized, generalized_schema = generalize_table(table, schema, privacy)
    frame = convert_arrow_to_frame(generalized)
    assert frame.groupby("patient_id").exact.is_monotonic_increasing.all()
    assert sorted(frame.exact) == sorted(visits.admitted)
    assert (frame.exact.dt.year == frame.admitted.dt.year).all()
    assert generalized["patient_id"] == pa.chunked_array(table["patient_id"])
    assert generalize_table(generalized, generalized_schema, privacy) == (generalized, generalized_schema)
