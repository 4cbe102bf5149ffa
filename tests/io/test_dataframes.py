"""DataFrame labels and dtypes survive fitting, sampling, imputation and evaluation."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from scoehr import ScoehrError, Synthesizer, evaluate
from scoehr.io.dataframes import convert_arrow_to_frame, convert_frame_to_arrow
from scoehr.io.file_metadata import FileMetadata
from scoehr.io.loading import load_table
from tiny import TINY

ROW_COUNT = 200
RNG = np.random.default_rng(0)
PATIENTS = pd.DataFrame({"sex": RNG.choice(["F", "M"], ROW_COUNT), "sbp": RNG.normal(130, 15, ROW_COUNT).round()})
MONTHS = pd.period_range("2023-01", periods=10, freq="M").repeat(20)
COLUMNS = {
    "sparse": pd.arrays.SparseArray(RNG.integers(0, 2, ROW_COUNT), fill_value=0),
    "sparse_float": pd.arrays.SparseArray(RNG.choice([np.nan, 1.5, 2.5], ROW_COUNT)),
    "month": MONTHS,
    "quarter": pd.period_range("2010Q1", periods=40, freq="Q-MAR").repeat(5),
    "month_level": pd.Categorical(MONTHS),
    "band": pd.IntervalIndex.from_breaks([0, 5, 10, 100, 200]).repeat(50),
    "dose_band": pd.IntervalIndex.from_breaks([0.5, 1.5, np.inf], closed="left").repeat(100),
    "stay": pd.interval_range(pd.Timestamp("2020-01-01"), periods=4, freq="7D").repeat(50),
    "cut": pd.cut(RNG.uniform(0, 100, ROW_COUNT), [0, 5.5, 50, 100]),
    "total": [10**21 + int(value) * 10**18 for value in RNG.integers(0, 500, ROW_COUNT)],
}
LABELS = [
    pd.Index([0, 1]),
    pd.Index(["a", 1.5], name="item"),
    pd.DatetimeIndex(["2020-01-01", "2021-01-01"]),
    pd.MultiIndex.from_tuples([("a", "x"), ("b", 2)], names=["group", None]),
]


@pytest.mark.parametrize("name", COLUMNS)
def test_dtype_survives_conversion_and_codec(round_trip_table, name):
    frame = PATIENTS.assign(x=COLUMNS[name])
    pd.testing.assert_frame_equal(convert_arrow_to_frame(convert_frame_to_arrow(frame)), frame)
    synthetic = convert_arrow_to_frame(round_trip_table(convert_frame_to_arrow(frame))[0])
    assert synthetic["x"].dtype == frame["x"].dtype
    assert synthetic["x"].isna().sum() == frame["x"].isna().sum()


@pytest.mark.parametrize("labels", LABELS, ids=str)
def test_labels_survive_the_codec(round_trip_table, labels):
    synthetic = convert_arrow_to_frame(round_trip_table(convert_frame_to_arrow(PATIENTS.set_axis(labels, axis=1)))[0])
    pd.testing.assert_index_equal(synthetic.columns, labels, exact=False)


def test_every_entry_point_keeps_labels_and_dtypes(tmp_path):
    frame = PATIENTS.assign(**COLUMNS)
    frame.columns = pd.MultiIndex.from_arrays([frame.columns, range(frame.shape[1])])
    Synthesizer(TINY, quiet=True).fit(frame).save(tmp_path / "model")
    synthesizer = Synthesizer.load(tmp_path / "model", quiet=True)
    synthetic = synthesizer.sample(100)
    pd.testing.assert_series_equal(synthetic.dtypes, frame.dtypes)

    incomplete = frame.copy()
    incomplete.isetitem(3, frame.iloc[:, 3].fillna(1.5))
    incomplete.iloc[:10, [1, 4, 8]] = np.nan
    imputed = synthesizer.impute(incomplete)
    pd.testing.assert_frame_equal(imputed[10:], incomplete[10:])
    assert imputed.iloc[:, [1, 4, 8]].notna().all(axis=None)

    metrics = evaluate(synthetic, train=frame[::2], holdout=frame[1::2], privacy_tests=False).metrics
    assert {column["name"] for column in metrics["columns"]} == set(map(str, frame.columns.tolist()))
    assert max(column["unknown"] for column in metrics["columns"]) < 0.2


def test_rare_interval_becomes_missing(round_trip_table):
    bands = pd.IntervalIndex.from_breaks([0, 5, 10, 15, 20]).repeat([97, 97, 3, 3])
    synthetic = convert_arrow_to_frame(round_trip_table(convert_frame_to_arrow(PATIENTS.assign(band=bands)))[0])
    assert set(synthetic["band"].dropna()) == {pd.Interval(0, 5), pd.Interval(5, 10)}


@pytest.mark.parametrize(
    "convert_table", [lambda table: table, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_string_view_is_accepted_by_fit_and_evaluate(convert_table):
    data = convert_table(
        pa.table({"sex": pa.array(PATIENTS["sex"].tolist(), pa.string_view()), "sbp": PATIENTS["sbp"]})
    )
    assert set(Synthesizer(TINY, quiet=True).fit(data).sample(100)["sex"]) == {"F", "M"}
    assert evaluate(data, train=data, holdout=data).metrics["columns"][0]["unknown"] == 0


def test_polars_frame_is_accepted_by_every_entry_point():
    frame = pl.DataFrame(PATIENTS.to_dict("list")).with_columns(
        ward=pl.col("sex").cast(pl.Categorical), grade=pl.col("sex").cast(pl.Enum(["M", "F"]))
    )
    synthesizer = Synthesizer(TINY, quiet=True).fit(frame)
    synthetic = synthesizer.sample(100)
    assert [set(synthetic[name]) for name in ("sex", "ward", "grade")] == [{"F", "M"}] * 3
    assert synthesizer.impute(frame.with_columns(pl.col("sbp").shift(5)))["sbp"].notna().all()
    evaluation = evaluate(pl.DataFrame(synthetic.to_dict("list")), train=frame[:100], holdout=frame[100:])
    assert {column["name"] for column in evaluation.metrics["columns"]} == set(frame.columns)


@pytest.mark.parametrize("data", [pd.Series([1, 2]), pl.LazyFrame({"a": [1]}), [[1, 2]]])
def test_non_table_object_is_rejected(data):
    with pytest.raises(ScoehrError, match=f"not a {type(data).__name__}"):
        load_table(data)


def test_reloading_preserves_file_metadata(tmp_path):
    (tmp_path / "in.csv").write_text("sex;weight\nF;71,5\nM;80,2\n")
    table = load_table(tmp_path / "in.csv")
    assert (
        FileMetadata.from_arrow_schema(load_table(table).schema)
        == FileMetadata.from_arrow_schema(table.schema)
        != FileMetadata()
    )


def make_row_intervals():
    rng = np.random.default_rng(1)
    admission_dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, ROW_COUNT), "D")
    discharge_dates = admission_dates + pd.to_timedelta(rng.choice([2, 7], ROW_COUNT), "D")
    lower_bounds = rng.integers(0, 100, ROW_COUNT)
    return PATIENTS.assign(
        stay=pd.IntervalIndex.from_arrays(admission_dates, discharge_dates, closed="left"),
        limits=pd.IntervalIndex.from_arrays(lower_bounds, lower_bounds + rng.integers(1, 50, ROW_COUNT)),
    )


@pytest.mark.parametrize("labels", [["sex", "sbp", "stay", "limits"], [0, 1, 2, 3]])
def test_row_intervals_are_modeled_as_endpoints(labels):
    frame = make_row_intervals().set_axis(labels, axis=1)
    pd.testing.assert_frame_equal(convert_arrow_to_frame(convert_frame_to_arrow(frame)), frame)
    synthesizer = Synthesizer(TINY, quiet=True).fit(frame)
    synthetic = synthesizer.sample(200)
    pd.testing.assert_series_equal(synthetic.dtypes, frame.dtypes)
    assert synthetic.notna().all(axis=None)
    assert set(synthetic[labels[2]].array.length.days) == {2, 7}
    pd.testing.assert_frame_equal(synthesizer.impute(frame), frame)


@pytest.mark.parametrize("output_name", ["out.parquet", "shards/"])
def test_periods_and_intervals_survive_parquet(tmp_path, output_name):
    frame = make_row_intervals().assign(**{name: COLUMNS[name] for name in ("month", "quarter", "band")})
    frame.to_parquet(tmp_path / "in.parquet")
    synthesizer = Synthesizer(TINY, quiet=True).fit(tmp_path / "in.parquet")
    synthesizer.sample_to(f"{tmp_path}/{output_name}", 200)
    synthetic = pd.read_parquet(tmp_path / output_name)
    pd.testing.assert_series_equal(synthetic.dtypes, frame.dtypes)
    assert synthetic.notna().all(axis=None)
    assert set(synthetic["month"]) <= set(MONTHS)
    assert set(synthetic["band"]) == set(frame["band"])
    pd.testing.assert_frame_equal(convert_arrow_to_frame(load_table(tmp_path / output_name)), synthetic)


def test_polars_128_bit_integers_are_exact():
    values = [10**30 + 1, None, 7]
    frame = pl.DataFrame({"total": pl.Series(values, dtype=pl.Int128), "age": [1, 2, 3]})
    assert load_table(frame).to_pydict() == {"total": values, "age": [1, 2, 3]}
