"""CSV variants are read like a clean file, and are written back in their own dialect."""

import gzip

import pyarrow as pa
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.files import infer_output_suffix, read_table, write_table

CLEAN_CSV = 'id,city,weight,dx\n1,New Haven,71.5,0389\n2,"Hartford, CT",80.25,250.00\n3,Köln,,V57\n4,Bath,-3.5,1E5\n'
EXPECTED_CELLS = {
    "id": ["1", "2", "3", "4"],
    "city": ["New Haven", "Hartford, CT", "Köln", "Bath"],
    "weight": ["71.5", "80.25", None, "-3.5"],
    "dx": ["0389", "250.00", "V57", "1E5"],
}
EUROPEAN_CSV = "id;city;weight;dx\n1;New Haven;71,5;0389\n2;Hartford, CT;80,25;250.00\n3;Köln;;V57\n4;Bath;-3,5;1E5\n"
QUOTED_CSV = '"id","city","weight","dx"\n1,"New Haven",71.5,"0389"\n2,"Hartford, CT",80.25,"250.00"\n3,"Köln",,"V57"\n'
DIALECTS = {
    "plain": CLEAN_CSV,
    "windows": CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "byte order mark": "\ufeff" + CLEAN_CSV,
    "european": EUROPEAN_CSV,
    "pipes": EUROPEAN_CSV.replace(";", "|").replace("1,5", "1.5").replace("0,25", "0.25").replace("3,5", "3.5"),
    "from R": QUOTED_CSV + '4,"Bath",-3.5,"1E5"\n',
}
IRREGULAR_FILES = {
    "title": "Ward 3 export\n\n" + CLEAN_CSV,
    "byte order mark and title": "\ufeffWard 3, March\n" + CLEAN_CSV,
    "padded title": "Ward 3,,,\nExported,2024-01-31,,\n,,,\n" + CLEAN_CSV,
    "separator line": "sep=;\n" + EUROPEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n3,", "\n\n,,,\n   \n3,") + "\n,,,\n",
    "stray spaces": CLEAN_CSV.replace("id,", " id ,").replace("Bath", " Bath\u00a0").replace(",,", ", ,"),
    "space after commas": CLEAN_CSV.replace(",", ", ").replace(",  CT", ", CT"),
    "last column empty": CLEAN_CSV.replace("\n", ",\n"),
    "rows end in a comma": CLEAN_CSV.replace("\n", ",\n").replace("dx,", "dx"),
    "no last line end": CLEAN_CSV.rstrip(),
    "separate accent": CLEAN_CSV.replace("ö", "o\u0308"),
    "full-width digits": CLEAN_CSV.replace("71.5", "７１．５"),
    "typographic minus": CLEAN_CSV.replace("-3", "\u22123"),
    "two exports joined": CLEAN_CSV.replace("3,K", "id,city,weight,dx\n3,K"),
    "totals": CLEAN_CSV + "Total,,148.25,\n",
    "database footer": CLEAN_CSV + "\n(4 rows affected)\n",
}


@pytest.fixture
def write_text_file(tmp_path):
    def write_file(text, name="in.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("name", [*DIALECTS, *IRREGULAR_FILES])
def test_csv_variant_reads_like_clean_file(write_text_file, name):
    assert read_table(write_text_file((DIALECTS | IRREGULAR_FILES)[name])).to_pydict() == EXPECTED_CELLS


@pytest.mark.parametrize("name", DIALECTS)
def test_dialect_round_trip_is_byte_identical(write_text_file, tmp_path, name):
    table = read_table(write_text_file(DIALECTS[name]))
    write_table([table.slice(0, 1), table.slice(1)], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == DIALECTS[name].encode()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_is_required_and_preserved(write_text_file, tmp_path, encoding):
    path = write_text_file(CLEAN_CSV, encoding=encoding)
    with pytest.raises(ScoehrError, match="--encoding"):
        read_table(path)
    write_table(table := read_table(path, encoding), tmp_path / "out.csv")
    assert table.to_pydict() == EXPECTED_CELLS
    assert (tmp_path / "out.csv").read_bytes() == path.read_bytes()


def test_gzip_output_is_independent_of_filename(tmp_path):
    for name in ("a.tsv.gz", "b.TSV.GZ"):
        write_table(pa.table(EXPECTED_CELLS), tmp_path / name)
    assert (tmp_path / "a.tsv.gz").read_bytes() == (tmp_path / "b.TSV.GZ").read_bytes()
    assert gzip.decompress((tmp_path / "a.tsv.gz").read_bytes()).startswith(b"id\tcity")
    assert read_table(tmp_path / "b.TSV.GZ").to_pydict() == EXPECTED_CELLS
    assert infer_output_suffix(tmp_path / "b.TSV.GZ") == ".tsv.gz"


def test_output_suffix_overrides_source_delimiter(write_text_file, tmp_path):
    write_table(read_table(write_text_file("a\tb\nx\t1\n", "in.tsv")), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "a,b\nx,1\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\nx,"1,234.5"\ny,"12,000"\n', ["1234.5", "12000"]),
        ('a,b\nx,"1,234"\ny,980\n', ["1234", "980"]),
        ("a;b\nx;1.234,5\ny;12 000\n", ["1234.5", "12000"]),
        ("a;b\n0,5;1.234\n1,5;980\n", ["1234", "980"]),
        ("a;b\nx;1,234\ny;<0,010\n", ["1.234", "<0.010"]),
        ("a\tb\n0,5\t1,234\n2,5\t2,500\n", ["1.234", "2.500"]),
        ("a;b\n0,5;250.00\n1,5;401.9\n", ["250.00", "401.9"]),
        ('a,b\nx,"1,2,3"\ny,"1,2"\n', ["1,2,3", "1,2"]),
    ],
)
def test_decimal_and_thousands_separators_are_distinguished(write_text_file, text, expected):
    assert read_table(write_text_file(text))["b"].to_pylist() == expected


def test_single_list_column_is_not_split(write_text_file):
    assert read_table(write_text_file("history\nasthma;gout\ngout;stroke\nstroke;asthma\n")).column_names == ["history"]


def test_single_column_preserves_nulls_and_lists(write_text_file, tmp_path):
    text = 'dx\nI10;E11.9\n""\nI10;K21.9\nJ18.9;I10\n'
    table = read_table(write_text_file(text))
    assert table.to_pydict() == {"dx": ["I10;E11.9", None, "I10;K21.9", "J18.9;I10"]}
    write_table(table, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == text


@pytest.mark.parametrize("header", [",a,b", "0,1,2", "id,250,401"])
def test_header_may_have_empty_or_numeric_names(write_text_file, header):
    assert read_table(write_text_file(f"{header}\n1,0,1\n2,1,0\n3,0,0\n")).column_names == header.split(",")


def test_formulas_are_escaped_but_lab_results_are_not(tmp_path):
    cells = {"=a": ["=1+1", "@SUM(A1)", "+cmd|x", "++", "-", "-1.5", "-ve"], "b": ["two\nlines"] * 7}
    write_table(pa.table(cells), tmp_path / "out.csv")
    first_column = [line.split(",")[0] for line in (tmp_path / "out.csv").read_text().splitlines() if "," in line]
    assert first_column == ["'=a", "'=1+1", "'@SUM(A1)", "'+cmd|x", "++", "-", "-1.5", "-ve"]
    assert read_table(tmp_path / "out.csv").to_pydict() == cells


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "it is empty"),
        ("a,b\n", "no rows"),
        ("a,b", "no rows"),
        ("a,b\n1,2\n3,4\nSECRET,5,6\n", "row 4 has 3 cells, but the header has 2"),
        ("a,a\nSECRET,2\n", "columns 1 and 2 have the same name"),
        ("SECRET,54,1.5\nBo,61,2.5\nCy,47,0.5\n", "row 1 contains data values"),
        ("SECRET,F,North\nBo,M,North\nCy,F,South\n", "row 1 contains data values"),
        ("id,sex,pressure,\n,,systolic,diastolic\n" + "SECRET,F,120,70\n" * 5, "continues in the next row"),
        ("a\tb\nSECRET\t1,234\nx\t2,500\n", "decimals or thousands"),
        ('a,b,c,d,e\n1,2,3,4,"SECRET\n' + "1,2,3,4,5\n" * 9, "column 'e', data row 1, is never closed"),
        (",".join(f"c{index}" for index in range(10_001)) + "\n" + "1," * 10_000 + "1\n", "limit is 10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_error_names_cause_without_cell_values(write_text_file, text, expected_message):
    with pytest.raises(ScoehrError, match=expected_message) as error_info:
        read_table(write_text_file(text))
    assert "SECRET" not in str(error_info.value).rpartition(".csv")[2]


@pytest.mark.parametrize("suffix", [".csv.gz", ".parquet", ".xlsx", ".sav", ".dta", ".xpt", ".sas7bdat"])
def test_suffix_format_mismatch_is_rejected(write_text_file, suffix):
    with pytest.raises(ScoehrError, match="format does not match its suffix"):
        read_table(write_text_file(CLEAN_CSV * 50, f"in{suffix}"))


@pytest.mark.parametrize("space", [" ", "\u00a0", "\u202f"])
def test_thousands_spaces_are_removed_from_integers(tmp_path, space):
    text = "days;phone\n1_521;612_345_678\n963;698_765_432\n".replace("_", space)
    (tmp_path / "in.csv").write_text(text, encoding="utf-8")
    table = read_table(tmp_path / "in.csv")
    assert table["days"].to_pylist() == ["1521", "963"]
    assert [len(phone) for phone in table["phone"].to_pylist()] == [11, 11]
