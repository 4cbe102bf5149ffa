"""Dates keep their format, order, offsets and calendar patterns through the codec."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.schema.column_types import DateType

ROW_COUNT = 2000


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def sample_dates(rng, start="2019-01-01", span_days=1500):
    return pd.Series(pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, span_days, ROW_COUNT), "D"))


def add_offsets(dates, offsets, unit="D"):
    return dates + pd.to_timedelta(offsets, unit)


@pytest.mark.parametrize(
    "date_strings",
    [
        ["2020-03-04", "1999-12-25"],
        ["03/04/2020", "12/25/1999"],
        ["3/4/2020", "12/25/1999"],
        ["04/03/2020", "25/12/1999"],
        ["4.3.2020", "25.12.1999"],
        ["04-03-20", "25-12-99"],
        ["04MAR2020", "25DEC1999"],
        ["4-Mar-20", "25-Dec-99"],
        ["Mar 4, 2020", "Dec 25, 1999"],
        ["4 March 2020", "25 December 1999"],
        ["2020-03-04 07:05", "1999-12-25 23:59"],
        ["3/4/2020 7:05 AM", "12/25/1999 11:59 PM"],
        ["04MAR2020:07:05:09", "25DEC1999:23:59:00"],
        ["2020-03-04T07:05:09Z", "1999-12-25T23:59:00Z"],
        ["2020-03-04 07:05:09.000", "1999-12-25 23:59:00.000"],
        ["2020-03-04T07:05:09+01:00", "1999-12-25T23:59:00+01:00"],
    ],
    ids=lambda date_strings: date_strings[0],
)
def test_date_formats_parse_and_render_losslessly(date_strings):
    column = pa.chunked_array([date_strings])
    date_type = DateType().infer_parameters(column)
    assert date_type.infer_parameters(column) == date_type
    parsed = date_type.parse_column(column)
    parsed_days = (parsed.to_numbers() * date_type.unit_seconds).astype("datetime64[s]").astype("datetime64[D]")
    assert parsed_days.astype(str).tolist() == ["2020-03-04", "1999-12-25"]
    assert date_type.render_column(parsed, pa.string()).to_pylist() == date_strings


def test_two_digit_year_resolves_to_past():
    column = pa.chunked_array([["25/12/55"]])
    assert DateType().infer_parameters(column).parse_column(column).distinct_numbers[0] == np.datetime64(
        "1955-12-25"
    ).astype(int)


def test_minority_date_formats_are_parsed():
    column = pa.chunked_array([[f"{day}/03/2020" for day in range(10, 30)] + ["2020-03-10", "10/03/2020 00:00"]])
    parsed = DateType().infer_parameters(column).parse_column(column)
    assert len(parsed.distinct_numbers) == 20
    assert parsed.distinct_labels == (None,)


def test_ambiguous_dates_require_explicit_format(fit_table):
    frame = {"seen": [f"{1 + index % 12:02}/{1 + index // 12 % 12:02}/2020" for index in range(288)]}
    with pytest.raises(ScoehrError, match=r"'seen'.*%m/%d/%Y or %d/%m/%Y.*`format`"):
        fit_table(frame)
    assert (
        fit_table(frame, "columns: {seen: {kind: date, format: '%d/%m/%Y'}}")
        .decode_training_rows()
        .seen.isin(frame["seen"])
        .all()
    )


@pytest.mark.parametrize(
    "dtype", ["datetime64[ns]", "datetime64[s]", "datetime64[us, Europe/London]", "date32[pyarrow]"]
)
def test_typed_dates_keep_dtype_and_values(fit_table, rng, dtype):
    dates = sample_dates(rng)
    dates = dates.dt.tz_localize("Europe/London") if "London" in dtype else dates
    synthetic = fit_table({"seen": dates.astype(dtype)}).decode_training_rows().seen
    assert synthetic.dtype == dates.astype(dtype).dtype
    assert synthetic.isin(dates.astype(dtype)).all()
    assert len(synthetic) > 0.99 * ROW_COUNT


def test_order_and_offsets_hold_with_missing_dates(fit_table, rng):
    admitted = sample_dates(rng)
    stay = rng.geometric(0.3, ROW_COUNT) - 1
    frame = pd.DataFrame({"admitted": admitted, "discharged": add_offsets(admitted, stay)})
    frame = frame.apply(lambda dates: dates.dt.strftime("%d/%m/%Y")).mask(rng.random((ROW_COUNT, 2)) < 0.1)
    fitted = fit_table(frame)
    assert fitted.describe_constraints() == ["admitted <= discharged"]
    synthetic = fitted.sample_independent_rows().apply(pd.to_datetime, format="%d/%m/%Y")
    offsets = (synthetic.discharged - synthetic.admitted).dt.days.dropna()
    assert len(synthetic) > 0.95 * 4000  # only dates beyond the bounds are rejected
    assert offsets.min() == 0
    assert offsets.mean() == pytest.approx(stay.mean(), abs=0.2)
    assert np.allclose(synthetic.isna().mean(), 0.1, atol=0.025)
    assert synthetic.discharged[synthetic.admitted.isna()].nunique() > 200


def test_order_holds_across_missing_intermediate_time(fit_table, rng):
    arrived = add_offsets(sample_dates(rng), rng.integers(0, 1440, ROW_COUNT), "min")
    seen = add_offsets(arrived, rng.gamma(2, 20, ROW_COUNT).round(), "min")
    left = add_offsets(seen, rng.gamma(2, 60, ROW_COUNT).round(), "min")
    synthetic = fit_table(
        {"arrived": arrived, "seen": seen.mask(rng.random(ROW_COUNT) < 0.3), "left": left}
    ).sample_independent_rows()
    assert not (
        (synthetic.arrived > synthetic.seen) | (synthetic.seen > synthetic.left) | (synthetic.arrived > synthetic.left)
    ).any()
    assert (synthetic.left - synthetic.arrived).dt.total_seconds().mean() / 60 == pytest.approx(160, abs=12)
    assert len(synthetic) > 0.9 * 4000


def test_calendar_patterns_survive_shifted_dates(fit_table, rng):
    business_days = pd.bdate_range("2100-01-01", "2199-12-31")
    admitted = add_offsets(
        pd.Series(rng.choice(business_days[business_days.month.isin([12, 1, 2])], ROW_COUNT)),
        rng.integers(8, 12, ROW_COUNT),
        "h",
    )
    discharged = add_offsets(
        add_offsets(admitted.dt.normalize(), rng.integers(1, 9, ROW_COUNT)), rng.integers(14, 17, ROW_COUNT), "h"
    )
    synthetic = fit_table({"admitted": admitted, "discharged": discharged}).sample_independent_rows()
    assert set(synthetic.admitted.dt.day_of_week) == {0, 1, 2, 3, 4}
    assert set(synthetic.admitted.dt.month) == {12, 1, 2}
    assert set(synthetic.admitted.dt.hour) == {8, 9, 10, 11}
    assert set(synthetic.discharged.dt.hour) == {14, 15, 16}
    assert (synthetic.admitted.dt.day > 28).mean() == pytest.approx((admitted.dt.day > 28).mean(), abs=0.02)


def test_follow_up_dates_avoid_weekends(fit_table, rng):
    surgery = sample_dates(rng)
    visit = add_offsets(surgery, rng.integers(20, 90, ROW_COUNT)) + pd.offsets.BDay()
    synthetic = fit_table({"surgery": surgery, "visit": visit}).sample_independent_rows()
    assert synthetic.visit.dt.day_of_week.max() == 4
    assert (synthetic.visit - synthetic.surgery).dt.days.mean() == pytest.approx(
        (visit - surgery).dt.days.mean(), abs=2
    )


def test_month_truncated_dates_stay_on_first_day(fit_table, rng):
    born = sample_dates(rng, "1940-01-01", 20_000).dt.to_period("M").dt.to_timestamp()
    assert set(fit_table({"born": born, "seen": sample_dates(rng)}).sample_independent_rows().born.dt.day) == {1}


def test_stay_and_age_are_derived_from_dates(fit_table, rng):
    def compute_ages(born, dates):
        return dates.dt.year - born.dt.year - (dates.dt.strftime("%m%d") < born.dt.strftime("%m%d"))

    born = sample_dates(rng, "1930-01-01", 25_000)
    admitted = sample_dates(rng)
    stay = rng.geometric(0.2, ROW_COUNT)
    frame = pd.DataFrame({"born": born, "admitted": admitted, "discharged": add_offsets(admitted, stay - 1)})
    fitted = fit_table(frame.assign(age=compute_ages(born, admitted), stay=stay, weekday=admitted.dt.day_name()))
    synthetic = fitted.sample_independent_rows()
    assert (synthetic.age == compute_ages(synthetic.born, synthetic.admitted)).all()
    assert (synthetic.stay == (synthetic.discharged - synthetic.admitted).dt.days + 1).all()
    assert (synthetic.weekday == synthetic.admitted.dt.day_name()).all()
    assert len(synthetic) > 0.95 * 4000


def test_age_at_export_is_derived_from_birth(fit_table, rng):
    born = sample_dates(rng, "1930-01-01", 25_000)
    fitted = fit_table({"born": born, "age": 2024 - born.dt.year - (born.dt.strftime("%m%d") > "0701")})
    assert fitted.describe_constraints() == ["age is the years from born to 2024-07-01"]
    assert fitted.sample_independent_rows().age.nunique() > 60


def test_dates_and_offsets_are_clipped(fit_table, rng):
    admitted = sample_dates(rng)
    stay = rng.geometric(0.3, ROW_COUNT)
    admitted[0] = pd.Timestamp("1971-02-03")
    stay[1] = 777
    fitted = fit_table({"admitted": admitted, "discharged": add_offsets(admitted, stay)})
    for synthetic in (fitted.sample_independent_rows(), fitted.decode_training_rows()):
        assert np.sort(admitted)[4] <= synthetic.admitted.min() < synthetic.admitted.max() <= np.sort(admitted)[-5]
        assert (synthetic.discharged - synthetic.admitted).dt.days.max() <= np.sort(stay)[-5]
    assert "1971.0" not in fitted.codec.model_dump_json()


def test_weekdays_and_months_are_detected_as_cyclical(fit_table, rng):
    dates = sample_dates(rng)
    codec = fit_table(
        {"arrival": dates.dt.day_name().str[:3], "dc_month": dates.dt.month, "months": rng.poisson(3, ROW_COUNT)}
    ).codec
    assert set(codec.cyclic_angles) == {"arrival", "dc_month"}
    angles = dict(zip(codec.column_encoders["arrival"].labels, codec.cyclic_angles["arrival"], strict=True))
    assert np.cos(angles["Sun"] - angles["Mon"]) == pytest.approx(np.cos(angles["Tue"] - angles["Wed"]))
