"""Undocumented library behavior that `scoehr.io` depends on. A failure here means that a library changed."""

import gzip
import io
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyreadstat
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.files import read_table, write_table


def test_arrow_invalid_utf8_message_is_recognized(tmp_path):
    valid_rows = (b"F," + b"a" * 97 + b"\n") * 50_000  # longer than the preview, which Python decodes
    (tmp_path / "in.csv").write_bytes(b"sex,city\n" + valid_rows + b"M,K\xf6ln\n")
    with pytest.raises(ScoehrError, match="it is not utf-8 text"):
        read_table(tmp_path / "in.csv")


def test_arrow_straddling_object_message_is_recognized(tmp_path):
    oversized_cell = gzip.compress(b"a" * (1 << 23)) * 5  # spans more than two parser blocks
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(b"sex,note\nM,x\nF,") + oversized_cell)
    with pytest.raises(ScoehrError, match="a cell is over the limit"):
        read_table(tmp_path / "in.csv.gz")


@pytest.mark.parametrize(
    ("encoding", "expected_message"),
    [(None, "it is not utf-8 text"), ("punycode", "does not support the encoding punycode")],
)
def test_readstat_encoding_messages_are_recognized(tmp_path, encoding, expected_message):
    path = tmp_path / "in.sav"
    pyreadstat.write_sav(pd.DataFrame({"city": ["KXln"]}), path)
    path.write_bytes(path.read_bytes().replace(b"KXln", b"K\xf6ln"))
    with pytest.raises(ScoehrError, match=expected_message):
        read_table(path, encoding)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_readstat_short_write_message_is_recognized(tmp_path):
    (tmp_path / "out.sav").symlink_to("/dev/full")
    with pytest.raises(ScoehrError, match="No space left on device"):
        write_table(pa.table({"age": [50]}), tmp_path / "out.sav")


def test_arrow_csv_writer_preserves_invalid_utf8():
    """`csv_writer` passes its placeholder bytes through string arrays."""
    placeholder_bytes = b"\xf8\xf9\xfa\xfb"
    buffers = pa.array([placeholder_bytes, None]).buffers()
    values = pa.Array.from_buffers(pa.string(), 2, buffers)
    column = pa.chunked_array([values.take([1, 0])]).fill_null(values[0])
    sink = io.BytesIO()
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(pa.table({"note": column}), sink, options)
    assert sink.getvalue() == (placeholder_bytes + b"\n") * 2
