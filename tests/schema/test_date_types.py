"""Time zones, dates stored as numbers, sentinel dates and columns with few dates."""

from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr import Synthesizer
from scoehr.common.errors import ScoehrError
from scoehr.schema.column_types import DateType, temporal
from tiny import TINY

ROW_COUNT = 1200


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample_timestamps(rng, start="2019-01-01", span=1400, unit="D"):
    return pd.Series(pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, span, ROW_COUNT), unit)).dt.as_unit("s")


def compute_stay_minutes(frame):
    return (pd.to_datetime(frame.left, utc=True) - pd.to_datetime(frame.arrived, utc=True)).dt.total_seconds() / 60


def test_mixed_utc_offsets_preserve_durations(fit_table, rng):
    arrived = sample_timestamps(rng, span=10**6, unit="min").dt.tz_localize("UTC")
    left = arrived + pd.to_timedelta(rng.choice([20, 45], ROW_COUNT), "min")
    zones = rng.choice(["America/New_York", "America/Denver", "Asia/Kolkata"], ROW_COUNT)
    local_times = [time.tz_convert(zone).isoformat() for time, zone in zip(arrived, zones, strict=True)]
    fitted = fit_table({"arrived": local_times, "left": left.dt.strftime("%Y-%m-%dT%H:%M:%SZ")})
    assert fitted.describe_constraints() == ["arrived <= left"]
    assert set(compute_stay_minutes(fitted.sample_independent_rows())) == {20, 45}


@pytest.mark.parametrize("left_zone", ["America/New_York", "UTC"])
@pytest.mark.parametrize("start", ["2021-03-13", "2021-11-06"])
def test_durations_are_preserved_across_daylight_saving_changes(fit_table, rng, start, left_zone):
    arrived = sample_timestamps(rng, start, 3 * 1440, "min").dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    minutes = rng.integers(20, 200, ROW_COUNT)
    left = (arrived + pd.to_timedelta(minutes, "min")).dt.tz_convert(left_zone)
    fitted = fit_table({"arrived": arrived, "left": left, "stay": minutes})
    assert fitted.describe_constraints("elapsed") == ["stay is the minutes from arrived to left"]
    synthetic = fitted.sample_independent_rows()
    assert synthetic.left.dtype == left.dtype
    assert (compute_stay_minutes(synthetic) == synthetic.stay).all()
    assert synthetic.stay.mean() == pytest.approx(minutes.mean(), abs=4)


@pytest.mark.parametrize("date_format", ["%Y-%m-%d %H:%M%z", "%Y-%m-%dT%H:%M:%S%:z"])
def test_zoned_strings_preserve_local_hours_and_offsets(fit_table, rng, date_format):
    seen = (sample_timestamps(rng) + pd.to_timedelta(rng.integers(480, 720, ROW_COUNT), "min")).dt.tz_localize(
        "Europe/Paris"
    )
    synthetic = (
        fit_table({"seen": [time.to_pydatetime().strftime(date_format) for time in seen]})
        .sample_independent_rows()
        .seen
    )
    local_times = pd.to_datetime(synthetic, utc=True).dt.tz_convert("Europe/Paris")
    assert set(local_times.dt.hour) == {8, 9, 10, 11}
    assert [time.to_pydatetime().strftime(date_format) for time in local_times] == synthetic.tolist()


def test_condition_on_zoned_column_uses_local_time(rng):
    seen = sample_timestamps(rng, span=5 * 1440, unit="min").dt.tz_localize("Asia/Tokyo")
    synthesizer = Synthesizer(quiet=True, **TINY).fit(pd.DataFrame({"seen": seen}))
    assert set(synthesizer.sample(100, where="seen=2019-01-03", seed=0).seen.dt.day) == {3}


@pytest.mark.parametrize("column_names", [("admit_date", "discharge_date"), ("admitted", "x"), ("a", "b")])
@pytest.mark.parametrize("dtype", [int, float, str])
def test_excel_serials_are_dates(fit_table, rng, column_names, dtype):
    admitted = rng.integers(44927, 45627, ROW_COUNT)
    stays = rng.geometric(0.25, ROW_COUNT)
    fitted = fit_table(pd.DataFrame(dict(zip(column_names, (admitted, admitted + stays), strict=True))).astype(dtype))
    assert [column_type.format for column_type in fitted.schema.columns.values()] == ["excel", "excel"]
    start, end = fitted.sample_independent_rows().astype(float).to_numpy().T
    assert (end - start).min() == 1
    assert (end - start).mean() == pytest.approx(stays.mean(), abs=0.25)


@pytest.mark.parametrize(("date_format", "number"), [("excel", 45000.75), ("unix", 1678903200)])
def test_epoch_count_round_trips_exactly(date_format, number):
    column = pa.chunked_array([[number]])
    column_type = DateType().infer_parameters(column)
    parsed_column = column_type.parse_column(column)
    assert column_type.format == date_format
    assert parsed_column.distinct_numbers[0] * column_type.unit_seconds == pd.Timestamp("2023-03-15 18:00").timestamp()
    assert column_type.render_column(parsed_column, column.type).to_pylist() == [number]


def test_amounts_in_excel_serial_range_are_not_dates(fit_table, rng):
    columns = {name: rng.integers(30_000, 50_000, ROW_COUNT) for name in ("salary", "admission_cost")}
    columns["steps"] = rng.normal(40_000, 3_000, ROW_COUNT).astype(int)
    assert {column_type.kind for column_type in fit_table(columns).schema.columns.values()} == {"continuous"}


@pytest.mark.parametrize("date_format", ["%d%m%Y", "%m%d%Y", "%Y%m", "%m%Y", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("storage", ["text", "unpadded text", "int64", "float64"])
def test_digit_only_dates_stay_valid(fit_table, rng, date_format, storage):
    times = sample_timestamps(rng, span=1400 * 86_400, unit="s")
    texts = times.dt.strftime(date_format)
    string_columns = {"text": texts, "unpadded text": texts.str.lstrip("0")}
    real = string_columns[storage] if storage in string_columns else texts.astype(storage)
    fitted = fit_table({"x": real})
    assert fitted.schema.columns["x"].kind == "date"
    synthetic = fitted.sample_independent_rows().x
    assert synthetic.dtype == real.dtype
    assert set(synthetic.astype(str).str.len()) == set(real.astype(str).str.len())
    padded = synthetic.astype("int64").astype(str).str.zfill(len(texts[0]))
    assert pd.to_datetime(padded, format=date_format).between("2019", times.max()).all()


def test_ambiguous_digit_format_requires_another_date_column(fit_table, rng):
    ambiguous = [f"{day:02}{month:02}2020" for day, month in rng.integers(1, 13, (ROW_COUNT, 2))]
    with pytest.raises(ScoehrError, match=r"'seen'.*%m%d%Y or %d%m%Y.*`format`"):
        fit_table({"seen": np.array(ambiguous, int)})
    schema = fit_table({"seen": ambiguous, "born": sample_timestamps(rng).dt.strftime("%d%m%Y")}).schema
    assert schema.columns["seen"].format == "%d%m%Y"


def test_two_digit_birth_years_are_never_future():
    this_year = date.today().year
    years = list(range(this_year - 97, this_year - 18))
    column = pa.chunked_array([[f"25/06/{year % 100:02}" for year in years]])
    column_type = DateType().infer_parameters(column)
    assert pd.to_datetime(column_type.parse_column(column).to_numbers(), unit="D").year.tolist() == years


def parse_years(column_type, texts):
    days = column_type.parse_column(pa.chunked_array([texts])).to_numbers()
    return (days.astype(int).astype("datetime64[D]").astype("datetime64[Y]").astype(int) + 1970).tolist()


@pytest.mark.parametrize(("fit_year", "expected_years"), [(2027, [2020, 1945, 1975]), (2070, [2020, 2045, 2075])])
def test_two_digit_year_window_is_stored_at_fit(monkeypatch, fit_year, expected_years):
    class FrozenDate(date):
        @classmethod
        def today(cls):
            return cls(fit_year, 6, 1)

    with monkeypatch.context() as patch:
        patch.setattr(temporal, "date", FrozenDate)
        column_type = DateType().infer_parameters(pa.chunked_array([["25/06/19", "26/07/20", "27/08/21"]]))
    loaded_type = DateType.model_validate_json(column_type.model_dump_json())
    assert loaded_type.last_year == fit_year + 10
    assert parse_years(loaded_type, ["25/06/20", "25/06/45", "25/06/75"]) == expected_years


@pytest.mark.parametrize(
    ("last_year", "expected_years"),
    [(None, [2036, 1937, 1955]), (2060, [2036, 2037, 2055]), (2020, [1936, 1937, 1955])],
)
def test_last_year_applies_only_to_two_digit_years(last_year, expected_years):
    column_type = DateType(format="%d/%m/%y", unit="day", last_year=last_year)
    assert parse_years(column_type, ["31/12/36", "01/01/37", "25/06/55", "25/06/2099"]) == [*expected_years, 2099]


STORAGE_CONVERTERS = {
    "iso": lambda times: pd.Series(np.datetime_as_string(times, "D")),
    "timestamp": pd.Series,
    "zoned": lambda times: pd.Series(times).dt.tz_localize("UTC").dt.tz_convert("+09:00"),
    "date32": lambda times: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(times.astype("datetime64[D]")))),
    "digits": lambda times: pd.Series(np.datetime_as_string(times, "D")).str.replace("-", "").astype(int),
    "excel": lambda times: pd.Series((times - np.datetime64("1899-12-30")) // np.timedelta64(1, "D")),
}


@pytest.mark.parametrize("sentinel", ["9999-12-31", "1900-01-01", "2099-12-31", "1753-01-01"])
@pytest.mark.parametrize("storage", STORAGE_CONVERTERS)
def test_sentinel_date_frequency_is_preserved(fit_table, rng, sentinel, storage):
    start = sample_timestamps(rng).to_numpy()
    end = start + rng.integers(30, 700, ROW_COUNT).astype("timedelta64[D]")
    is_open = rng.random(ROW_COUNT) < 0.35
    real = STORAGE_CONVERTERS[storage](np.where(is_open, np.datetime64(sentinel, "s"), end))
    fitted = fit_table({"start_date": STORAGE_CONVERTERS[storage](start), "end_date": real})
    assert fitted.describe_constraints("order") == ["start_date <= end_date"]
    synthetic = fitted.sample_independent_rows().end_date
    is_sentinel = synthetic == real[is_open].iloc[0]
    assert is_sentinel.mean() == pytest.approx(is_open.mean(), abs=0.025)
    assert synthetic[~is_sentinel].between(real[~is_open].min(), real[~is_open].max()).all()


@pytest.mark.parametrize("sentinel", ["9999-12-31T23:59:59", "0001-01-01T00:00:00"])
@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/New_York"])
def test_extreme_sentinel_round_trips_in_any_zone(rng, sentinel, zone):
    times = sample_timestamps(rng, span=10**6, unit="min").to_numpy(copy=True)
    times[:100] = np.datetime64(sentinel)
    column = pa.chunked_array([pa.array(times, pa.timestamp("s", zone))])
    column_type = DateType().infer_parameters(column)
    parsed_column = column_type.parse_column(column)
    assert np.isnan(parsed_column.to_numbers()).sum() == 100
    assert column_type.render_column(parsed_column, column.type)[:100].equals(column.chunk(0)[:100])


def test_zone_detection_ignores_distant_outlier():
    texts = ["2021-01-05T10:30:00+01:00", "2021-07-05T10:30:00+02:00", "9999-12-31T23:59:59-05:00"]
    column = pa.chunked_array([texts])
    column_type = DateType().infer_parameters(column)
    assert column_type.render_column(column_type.parse_column(column.slice(0, 2)), pa.string()).to_pylist() == texts[:2]


def test_epoch_frequency_among_birth_dates_is_preserved(fit_table, rng):
    born = sample_timestamps(rng, "1930-01-01", 25_000).mask(rng.random(ROW_COUNT) < 0.1, pd.Timestamp("1970-01-01"))
    synthetic = fit_table({"born": born}).sample_independent_rows().born
    assert (synthetic == "1970-01-01").mean() == pytest.approx((born == "1970-01-01").mean(), abs=0.015)


def test_outlier_date_of_one_patient_is_not_stored(fit_table, rng, stored_bytes):
    patient_ids = np.arange(ROW_COUNT) // 20
    born = sample_timestamps(rng, "1980-01-01", 3000)[patient_ids].dt.strftime("%Y-%m-%d").to_numpy(copy=True)
    born[patient_ids == 0] = "1913-04-17"
    assert b"1913-04-17" not in stored_bytes(fit_table({"patient_id": patient_ids, "born": born}).codec)


def test_low_cardinality_dates_are_not_interpolated(fit_table, rng):
    waves = pd.to_datetime(["2019-03-04", "2019-09-17", "2020-02-28", "2021-06-09", "2021-11-23"])
    surveyed = pd.Series(rng.choice(waves, ROW_COUNT))
    sampled = surveyed + pd.to_timedelta(rng.integers(0, 200, ROW_COUNT), "D")
    surveyed[:2] = pd.Timestamp("2019-01-05")
    synthetic = fit_table({"surveyed": surveyed, "sampled": sampled}).sample_independent_rows()
    assert set(synthetic.surveyed) == set(waves)
    np.testing.assert_allclose(synthetic.surveyed.value_counts(normalize=True), 0.2, atol=0.04)
    assert (synthetic.surveyed <= synthetic.sampled).all()


def test_low_cardinality_visit_dates_are_not_interpolated(rng):
    waves = pd.to_datetime(["2019-03-04", "2019-09-17", "2020-02-28", "2021-06-09"])
    visits = pd.DataFrame({"patient_id": np.arange(800) // 4, "visit_date": np.tile(waves, 200)})
    visits = visits.assign(weight=rng.normal(70, 9, 800))[rng.random(800) < 0.8]
    synthetic = Synthesizer(quiet=True, **TINY).fit(visits).sample(400, seed=0)
    assert set(synthetic.visit_date) == set(waves)
    assert synthetic.groupby("patient_id").visit_date.diff().min() > pd.Timedelta(0)


@pytest.mark.parametrize(
    "convert_timestamps",
    [
        lambda times: times,
        lambda times: times.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
        lambda times: times.dt.strftime("%Y-%m-%d %H:%M:%S.%f").str[:-3],
        lambda times: times.dt.strftime("%Y-%m-%dT%H:%M:%S.%f+01:00"),
    ],
)
def test_subsecond_durations_are_preserved(fit_table, rng, convert_timestamps):
    arrived = sample_timestamps(rng).dt.as_unit("ms") + pd.to_timedelta(rng.integers(0, 86_400_000, ROW_COUNT), "ms")
    left = arrived + pd.to_timedelta(rng.choice([120, 457], ROW_COUNT), "ms")
    synthetic = fit_table(
        {"arrived": convert_timestamps(arrived), "left": convert_timestamps(left)}
    ).sample_independent_rows()
    assert set((compute_stay_minutes(synthetic) * 60_000).round()) == {120, 457}
    assert pd.to_datetime(synthetic.arrived, utc=True).dt.microsecond.nunique() > 100


def test_unix_millisecond_durations_are_preserved(fit_table, rng):
    start = 1_600_000_000_000 + rng.integers(0, 10**10, ROW_COUNT)
    end = start + rng.choice([120, 457], ROW_COUNT)
    synthetic = fit_table({"start_timestamp": start, "end_timestamp": end}).sample_independent_rows()
    assert set(synthetic.end_timestamp - synthetic.start_timestamp) == {120, 457}


def test_sentinel_date_satisfies_is_missing_condition(rng):
    dates = sample_timestamps(rng).dt.strftime("%Y-%m-%d").where(rng.random(ROW_COUNT) < 0.6, "9999-12-31")
    synthesizer = Synthesizer(TINY, quiet=True).fit(
        pd.DataFrame({"closed": dates, "score": rng.normal(size=ROW_COUNT)})
    )
    assert set(synthesizer.sample(50, where=["closed is missing"]).closed) == {"9999-12-31"}
    assert synthesizer.sample(50, where=["closed is not missing"]).closed.max() < "2024"
