"""Dates, special missing values and column names in the files of SAS, SPSS and Stata."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.files import read_table, require_writable_table, write_table

READERS = {".dta": pyreadstat.read_dta, ".sav": pyreadstat.read_sav, ".xpt": pyreadstat.read_xport}
WRITERS = {".dta": pyreadstat.write_dta, ".sav": pyreadstat.write_sav, ".xpt": pyreadstat.write_xport}
SAMPLE_DATE = date(2020, 4, 1)
DAYS_SINCE_1960 = (SAMPLE_DATE - date(1960, 1, 1)).days
SPSS_SECONDS = (SAMPLE_DATE - date(1582, 10, 14)).days * 86_400
FORMATS = [
    *((".dta", name, DAYS_SINCE_1960, SAMPLE_DATE) for name in ("%td", "%tdDD/NN/CCYY", "%-tdMon_dd,_CCYY", "%dD_m_Y")),
    (".dta", "%tcDDmonCCYY_HH:MM", (DAYS_SINCE_1960 * 86_400 + 60) * 1000, datetime(2020, 4, 1, 0, 1)),
    (".dta", "%tcHH:MM", 3_600_000, time(1)),
    (".dta", "%tw", 60 * 52 + 13, SAMPLE_DATE),
    (".dta", "%tmMon_CCYY", 60 * 12 + 3, SAMPLE_DATE),
    (".dta", "%tm", -1, date(1959, 12, 1)),
    (".dta", "%tq", 60 * 4 + 1, SAMPLE_DATE),
    (".dta", "%th", 60 * 2 + 1, date(2020, 7, 1)),
    (".dta", "%ty", 2020, date(2020, 1, 1)),
    (".dta", "%9.0g", 7, 7),
    *(
        (".xpt", name, DAYS_SINCE_1960, SAMPLE_DATE)
        for name in ("MONYY7", "YYQ6", "WORDDATE18", "DDMMYYS10", "E8601DA10")
    ),
    (".xpt", "DTDATE9", DAYS_SINCE_1960 * 86_400 + 60, datetime(2020, 4, 1, 0, 1)),
    (".xpt", "MMSS5", 90, time(0, 1, 30)),
    (".xpt", "TIME8", 90_000, timedelta(hours=25)),
    (".xpt", "DOLLAR8", 7, 7),
    *((".sav", name, SPSS_SECONDS, SAMPLE_DATE) for name in ("MOYR8", "QYR8", "WKYR10", "JDATE7", "EDATE10")),
    (".sav", "DATE11", SPSS_SECONDS + 60, datetime(2020, 4, 1, 0, 1)),
    (".sav", "DTIME11", 200_000, timedelta(seconds=200_000)),
    (".sav", "WKDAY3", 7, 7),
]


@pytest.mark.parametrize(("suffix", "display_format", "number", "expected"), FORMATS)
def test_display_format_round_trip(tmp_path, suffix, display_format, number, expected):
    frame = pd.DataFrame({"x": [float(number), None], "y": 1.0})
    WRITERS[suffix](frame, tmp_path / f"in{suffix}", variable_format={"x": display_format})
    table = read_table(tmp_path / f"in{suffix}")
    assert table["x"].to_pylist() == [expected, None]
    write_table(table, tmp_path / f"out{suffix}")
    output_frame, metadata = READERS[suffix](tmp_path / f"out{suffix}", disable_datetime_conversion=True)
    pd.testing.assert_frame_equal(output_frame, frame)
    assert metadata.original_variable_types["x"].rstrip(".") == display_format


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_timestamps_of_every_unit_are_written(tmp_path, suffix, unit):
    values = [datetime(2020, 1, 31, 8, 15, 7), None, datetime(1931, 5, 2)]
    write_table(pa.table({"x": pa.array(values, pa.timestamp(unit)), "y": [1, 2, 3]}), tmp_path / f"out{suffix}")
    assert READERS[suffix](tmp_path / f"out{suffix}", output_format="dict")[0]["x"] == values


def test_codec_preserves_monthly_date_format_and_mean(tmp_path, round_trip_table):
    months = np.random.default_rng(0).integers(600, 780, 500).astype(float)
    pyreadstat.write_dta(pd.DataFrame({"onset": months}), tmp_path / "in.dta", variable_format={"onset": "%tm"})
    write_table(round_trip_table(read_table(tmp_path / "in.dta"))[0], tmp_path / "out.dta")
    output_frame, metadata = pyreadstat.read_dta(tmp_path / "out.dta")
    assert metadata.original_variable_types == {"onset": "%tm"}
    assert output_frame["onset"].mean() == pytest.approx(months.mean(), abs=0.2)


@pytest.fixture
def tagged_table(tmp_path):
    """A Stata file with special missing values in a measurement, a labeled code and a date."""
    tags = ["a"] * 20 + ["b"] * 10 + [None] * 10
    frame = pd.DataFrame(
        {
            "weight": [*np.linspace(50, 100, 160).round(1).tolist(), *tags],
            "smoker": [*tags, *[1, 2] * 80],
            "seen": [*map(float, range(22_000, 22_160)), *tags],
        },
        dtype=object,
    )
    pyreadstat.write_dta(
        frame,
        tmp_path / "in.dta",
        missing_user_values={name: ["a", "b"] for name in frame},
        variable_value_labels={"smoker": {1: "Yes", 2: "No", "a": "Refused"}},
        variable_format={"seen": "%td"},
    )
    return read_table(tmp_path / "in.dta")


def test_codec_preserves_stata_special_missing_values(tmp_path, tagged_table, round_trip_table):
    synthetic, codec = round_trip_table(tagged_table)
    write_table(synthetic, tmp_path / "out.dta")
    output_frame, metadata = pyreadstat.read_dta(tmp_path / "out.dta", user_missing=True)
    assert [column_type.kind for column_type in codec.table_schema.columns.values()] == [
        "continuous",
        "category",
        "date",
    ]
    for name in output_frame:
        assert [
            (output_frame[name] == "a").sum(),
            (output_frame[name] == "b").sum(),
            output_frame[name].isna().sum(),
        ] == [20, 10, 10]
    assert metadata.variable_value_labels == {"smoker": {1: "Yes", 2: "No", "a": "Refused"}}
    assert metadata.original_variable_types["seen"] == "%td"


def test_xport_preserves_special_missing_values(tmp_path, tagged_table):
    write_table(tagged_table, tmp_path / "out.xpt")
    table = read_table(tmp_path / "out.xpt")
    for name in tagged_table.column_names:
        assert table[name].to_pylist() == [cell and cell.upper() for cell in tagged_table[name].to_pylist()]
    assert pd.read_sas(tmp_path / "out.xpt")["weight"].isna().sum() == 40


def test_special_missing_values_become_spss_user_missing(tmp_path, tagged_table):
    write_table(tagged_table, tmp_path / "out.sav")
    output_frame, metadata = pyreadstat.read_sav(tmp_path / "out.sav")
    assert output_frame.isna().sum().tolist() == [40, 40, 40]
    assert metadata.variable_value_labels["smoker"] == {1: "Yes", 2: "No", -11: "Refused", -12: ".b"}


@pytest.mark.parametrize(
    ("suffix", "names", "expected_message"),
    [
        (".sav", ["Age", "age"], "'Age' and 'age'"),
        (".zsav", ["by"], "'by': its name is a reserved word"),
        (".sav", ["a" * 65], "at most 64 bytes"),
        (".dta", ["in"], "'in': its name is a reserved word"),
        (".dta", ["d.time"], "'d.time': a name must"),
        (".xpt", ["Age", "AGE"], "'Age' and 'AGE'"),
        (".xpt", ["größe"], "ASCII"),
        (".xpt", ["_N_"], "reserved word"),
    ],
)
def test_invalid_column_name_is_rejected_before_writing(tmp_path, suffix, names, expected_message):
    with pytest.raises(ScoehrError, match=expected_message):
        require_writable_table(f"out{suffix}", names)
    with pytest.raises(ScoehrError, match=expected_message):
        write_table(pa.table({name: [1.0] for name in names}), tmp_path / f"out{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "names"), [(".dta", ["Age", "age", "größe"]), (".sav", ["d.time", "größe"]), (".xpt", ["by", "_x"])]
)
def test_valid_column_name_is_written(tmp_path, suffix, names):
    write_table(pa.table({name: [1.0] for name in names}), tmp_path / f"out{suffix}")
    assert read_table(tmp_path / f"out{suffix}").column_names == names


def test_codec_preserves_spss_missing_codes_in_dates(tmp_path, round_trip_table):
    visit_seconds = np.r_[SPSS_SECONDS + 86_400.0 * np.arange(200), [-99] * 30, [-98] * 20, [np.nan] * 10]
    pyreadstat.write_sav(
        pd.DataFrame({"seen": visit_seconds}),
        tmp_path / "in.sav",
        variable_format={"seen": "ADATE10"},
        missing_ranges={"seen": [{"lo": -99, "hi": -90}]},
        variable_value_labels={"seen": {-99: "Refused"}},
    )
    synthetic = round_trip_table(read_table(tmp_path / "in.sav"))[0]
    write_table(synthetic, tmp_path / "out.sav")
    output_frame, metadata = pyreadstat.read_sav(
        tmp_path / "out.sav", user_missing=True, disable_datetime_conversion=True
    )
    assert [output_frame.seen.eq(-99).sum(), output_frame.seen.eq(-98).sum(), output_frame.seen.isna().sum()] == [
        30,
        20,
        10,
    ]
    assert output_frame.seen.between(visit_seconds[0], visit_seconds[199]).sum() == 200
    assert metadata.missing_ranges == {"seen": [{"lo": -99, "hi": -90}]}
    assert metadata.variable_value_labels == {"seen": {-99: "Refused"}}
    assert metadata.original_variable_types == {"seen": "ADATE10"}

    write_table(synthetic, tmp_path / "out.dta")
    output_frame, metadata = pyreadstat.read_dta(
        tmp_path / "out.dta", user_missing=True, disable_datetime_conversion=True
    )
    assert output_frame.seen.eq("b").sum() == 30
    assert metadata.variable_value_labels == {"seen": {"b": "Refused"}}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "latin_1", "iso8859_15", "macintosh"])
def test_python_codec_names_are_accepted(tmp_path, suffix, encoding):
    path = tmp_path / f"in{suffix}"
    WRITERS[suffix](pd.DataFrame({"city": ["KXln", "Bath"]}), path)
    path.write_bytes(path.read_bytes().replace(b"KXln", "Köln".encode(encoding)))
    assert read_table(path, encoding)["city"].to_pylist() == ["Köln", "Bath"]


@pytest.mark.parametrize(("encoding", "expected"), [(None, "KÃ¶ln"), ("utf8", "Köln")])
def test_encoding_overrides_declared_encoding(tmp_path, encoding, expected):
    path = tmp_path / "in.dta"
    pyreadstat.write_dta(pd.DataFrame({"city": ["Köln"]}), path, version=13)  # UTF-8 bytes in a cp1252 format
    assert read_table(path, encoding)["city"].to_pylist() == [expected]


def test_single_digit_spss_missing_code_is_written(tmp_path):
    frame = pd.DataFrame({"visit": [SPSS_SECONDS, 9.0]})
    pyreadstat.write_sav(frame, tmp_path / "in.sav", variable_format={"visit": "DATE11"}, missing_ranges={"visit": [9]})
    write_table(read_table(tmp_path / "in.sav"), tmp_path / "out.sav")
    output_frame, _ = pyreadstat.read_sav(tmp_path / "out.sav", user_missing=True, disable_datetime_conversion=True)
    pd.testing.assert_frame_equal(output_frame, frame)
