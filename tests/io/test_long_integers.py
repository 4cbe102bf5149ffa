"""Repeated integers with more digits than a float holds."""

import pyarrow as pa
import pytest


@pytest.mark.parametrize("dtype", [pa.string(), pa.int64(), pa.decimal128(38)], ids=str)
def test_repeated_19_digit_integers_are_exact(round_trip_table, dtype):
    values = pa.array([73211009, 44054006, 195967001, 1234567890123456701] * 50).cast(dtype)
    synthetic, _ = round_trip_table(pa.table({"finding": values}))
    assert sorted(synthetic["finding"].to_pylist()) == sorted(values.to_pylist())
