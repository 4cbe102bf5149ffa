"""Columns on which synthetic data tools commonly fail, passed through disclosure control and the codec."""

from datetime import time
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.dataframes import convert_arrow_to_frame, convert_frame_to_arrow
from scoehr.io.files import read_table, write_table
from scoehr.schema.column_types import CodeType
from scoehr.schema_inference.infer import infer_schema

ROW_COUNT = 1000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def round_trip_csv(tmp_path, round_trip_table):
    """Round-trip columns from CSV to CSV, and return the output as unparsed text with the inferred column types."""

    def run_round_trip(**columns):
        pd.DataFrame(columns).to_csv(tmp_path / "in.csv", index=False)
        synthetic, codec = round_trip_table(read_table(tmp_path / "in.csv"))
        write_table(synthetic, tmp_path / "out.csv")
        return pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False), codec.table_schema.columns

    return run_round_trip


@pytest.mark.parametrize(
    "labels",
    [
        ["0389", "02116", "250.00", "V57", "1E5"],
        ["0389", "02116"],
        ["250.00", "250.0", "401.9"],
        ["1E5", "2E7", "100"],
        ["None", "NA", "null", "Mild", ""],
        ["constant"],
        ["7"],
        [""],
    ],
)
def test_category_labels_are_preserved_verbatim(round_trip_csv, labels):
    values = np.resize(labels, ROW_COUNT)
    synthetic, _ = round_trip_csv(x=values, age=np.resize(range(20, 90), ROW_COUNT))
    assert sorted(synthetic["x"]) == sorted(values)


@pytest.mark.parametrize("label", ["?", ".", "NA", "NULL", "", "<0.01", ">200"])
def test_label_among_numbers_keeps_column_continuous(round_trip_csv, rng, label):
    synthetic, column_types = round_trip_csv(x=[label] * 200 + [f"{number:.2f}" for number in rng.normal(50, 9, 800)])
    assert column_types["x"].kind == "continuous"
    assert (synthetic["x"] == label).sum() == 200
    assert synthetic["x"][synthetic["x"] != label].str.fullmatch(r"\d\d\.\d\d").all()


def test_point_masses_precision_and_heaping_are_preserved(round_trip_csv, rng):
    visits = np.where(rng.random(ROW_COUNT) < 0.9, 0, rng.geometric(0.2, ROW_COUNT))
    pressure = rng.normal(130, 18, ROW_COUNT)
    pressure = np.where(rng.random(ROW_COUNT) < 0.5, pressure.round(-1), pressure.round()).astype(int)
    synthetic, _ = round_trip_csv(visits=visits, temperature=rng.normal(37, 0.6, ROW_COUNT).round(1), pressure=pressure)
    assert synthetic["visits"].str.isdecimal().all()
    assert (synthetic["visits"] == "0").sum() == (visits == 0).sum()
    assert synthetic["temperature"].str.fullmatch(r"\d\d\.\d").all()
    assert synthetic["pressure"].str.endswith("0").mean() == pytest.approx(np.mean(pressure % 10 == 0), abs=0.03)


def test_units_and_times_of_day_are_preserved(round_trip_csv, rng):
    clock = [f"{hour:02}:{minute:02}" for hour, minute in rng.integers(0, [24, 60], (ROW_COUNT, 2))]
    synthetic, _ = round_trip_csv(weight=[f"{number:.1f} kg" for number in rng.normal(70, 5, ROW_COUNT)], clock=clock)
    assert synthetic["weight"].str.fullmatch(r"\d\d\.\d kg").all()
    assert synthetic["weight"].str[:4].astype(float).mean() == pytest.approx(70, abs=0.5)
    assert synthetic["clock"].str.fullmatch(r"[012]\d:[0-5]\d").all()


def test_decimal_commas_are_preserved(tmp_path, round_trip_table, rng):
    frame = pd.DataFrame({"sex": np.resize(["F", "M"], ROW_COUNT), "weight": rng.normal(70, 5, ROW_COUNT).round(1)})
    frame.to_csv(tmp_path / "in.csv", sep=";", decimal=",", index=False)
    write_table(round_trip_table(read_table(tmp_path / "in.csv"))[0], tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv", sep=";", decimal=",")["weight"].mean() == pytest.approx(70, abs=0.5)


def test_frame_keeps_dtypes_and_missing_values(round_trip_table, rng):
    integers = pd.Series(rng.integers(20, 90, ROW_COUNT)).mask(np.arange(ROW_COUNT) < 100)
    strings = pd.Series(np.resize(["low", "high"], ROW_COUNT))
    frame = pd.DataFrame(
        {
            **{dtype: integers.astype(dtype) for dtype in ("Int64", "UInt8", "float64", "float32", "Float64")},
            **{dtype: strings.astype(dtype) for dtype in ("str", "object", "string")},
            "ordered": pd.Categorical(strings, ["low", "high"], ordered=True),
            "boolean": (integers > 50).astype("boolean").mask(integers.isna()),
            "bool": rng.random(ROW_COUNT) < 0.3,
            "zoned": pd.date_range("2020-01-01", periods=ROW_COUNT, freq="7h", tz="Europe/London"),
            "stay": pd.to_timedelta(rng.integers(1, 5000, ROW_COUNT), "min"),
            "empty": np.nan,
            "nothing": None,
        }
    )
    synthetic = convert_arrow_to_frame(round_trip_table(convert_frame_to_arrow(frame))[0])
    pd.testing.assert_series_equal(synthetic.dtypes, frame.dtypes)
    pd.testing.assert_series_equal(synthetic.isna().sum(), frame.isna().sum())
    assert (synthetic["float64"].dropna() % 1 == 0).all()
    assert synthetic["stay"].mean() / frame["stay"].mean() == pytest.approx(1, abs=0.02)


def test_uncommon_arrow_types_are_preserved(round_trip_table, rng, tmp_path):
    table = pa.table(
        {
            "clock": [time(hour, minute) for hour, minute in rng.integers(0, [24, 60], (ROW_COUNT, 2))],
            "decimal": [Decimal(int(number)) / 100 for number in rng.integers(100, 999, ROW_COUNT)],
            "view": pa.array(["a", "b"] * (ROW_COUNT // 2), pa.string_view()),
            "half": rng.normal(5, 1, ROW_COUNT).astype(np.float16),
            "list": [[1, 2]] * ROW_COUNT,
            "bytes": [b"x"] * ROW_COUNT,
        }
    )
    write_table(table, tmp_path / "in.parquet")
    table = read_table(tmp_path / "in.parquet")
    synthetic = round_trip_table(table)[0]
    assert synthetic.schema.types == table.schema.types
    assert [column.null_count for column in synthetic.columns] == [0, 0, 0, 0, ROW_COUNT, ROW_COUNT]
    write_table(synthetic, tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv").shape == table.shape


def test_pandas_interval_categories_are_preserved(round_trip_table):
    frame = pd.DataFrame({"band": pd.cut(np.arange(1, 101), [0, 50, 100])})
    assert (
        convert_arrow_to_frame(round_trip_table(convert_frame_to_arrow(frame))[0])["band"].dtype == frame["band"].dtype
    )


@pytest.mark.parametrize("values", [["a", "b", ""], ["1", "2.5", ""]])
def test_single_column_table_keeps_every_row(round_trip_csv, values):
    assert sorted(round_trip_csv(x=values * 20)[0]["x"]) == sorted(values * 20)


def test_high_cardinality_strings_are_text():
    strings = pa.array(np.arange(300_000)).cast(pa.string())
    names = pc.binary_join_element_wise("word", strings, " ")
    assert infer_schema(pa.table({"x": names})).columns["x"].kind == "text"
    assert infer_schema(pa.table({"x": pa.chunked_array([names] * 3)})).columns["x"].kind == "text"


def test_direct_identifiers_are_never_stored_or_generated(round_trip_table, stored_bytes, rng):
    direct_identifiers = {
        "a": ["John Smith", "Mary Okoro", "Priya Nair"],
        "b": [f"person{number}@example.org" for number in range(3)],
        "c": [f"203-555-010{number}" for number in range(3)],
        "d": [str(number) for number in rng.integers(10**7, 10**8, 40)],
        "mrn": [f"MR-{number}" for number in range(1000, 1100)],
    }
    table = pa.table(
        {name: np.resize(values, ROW_COUNT) for name, values in direct_identifiers.items()}
        | {"age": np.arange(ROW_COUNT) % 70}
    )
    synthetic, codec = round_trip_table(table)
    disclosed_text = stored_bytes(codec).decode("latin-1") + str(synthetic.to_pydict())
    assert [value for values in direct_identifiers.values() for value in values if value in disclosed_text] == []


@pytest.mark.parametrize(
    "real_ids", [np.arange(100, dtype=np.int8), np.arange(100) * 7.0, [f"SYN-{number}" for number in range(100)]]
)
def test_generated_identifiers_are_unique_and_disjoint(real_ids):
    table = pa.table({"patient_id": real_ids})
    identifier_type = infer_schema(table).columns["patient_id"]
    generated_ids = identifier_type.generate_values(range(5000), 5000, table["patient_id"].type).to_pylist()
    assert len(set(generated_ids) - set(table["patient_id"].to_pylist())) == 5000


@pytest.mark.parametrize(
    ("codes", "expected_parents"),
    [
        (["0389", "E8790", "V3001", "250.83"], ["038", "E879", "V30", "250"]),
        (["I509", "E8790", "E11.9"], ["I50", "E87", "E11"]),
        (["486-", "4019", "E8790"], ["486-", "401-", "E879"]),
        (["I509", "4019", "E8790"], ["I50", "401", "E879"]),
    ],
)
def test_rare_code_parent_follows_its_coding_system(codes, expected_parents):
    assert CodeType().get_parent_labels(codes) == expected_parents


def test_six_rows_are_rejected(round_trip_table):
    with pytest.raises(ScoehrError, match="Too few patients to protect"):
        round_trip_table(pa.table({"age": [50, 61, 47, 80, 33, 29]}))
