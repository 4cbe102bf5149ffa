"""Comments, units, separators and footers are skipped with a note, and patient rows are never skipped."""

import numpy as np
import pandas as pd
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.files import read_table

ROW_COUNT = 120


def make_patients(seed=0, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": np.arange(1, row_count + 1),
            "sex": rng.choice(["F", "M"], row_count),
            "age": rng.integers(20, 90, row_count),
            "weight": rng.normal(75, 12, row_count).round(1),
        }
    )


PATIENTS = make_patients()
NAMES = [f"{first}{second}son" for first in "ABCDEFGHIJKL" for second in "abcdefghij"]
SUMS = [int(PATIENTS["age"].sum()), round(float(PATIENTS["weight"].sum()), 1)]
MEANS = PATIENTS[["age", "weight"]].mean().round(2).tolist()
FOOTERS = {
    "total with a count": [["Total (n=120)", None, *SUMS]],
    "unlabeled sum": [[None, None, *SUMS]],
    "one unlabeled sum": [[None, None, None, SUMS[1]]],
    "unlabeled mean": [[None, None, *MEANS]],
    "total then mean": [["Total", None, *SUMS], ["Mean", None, *MEANS]],
    "mean then total": [["Mean", None, *MEANS], ["Total", None, *SUMS]],
    "median": [["Median", None, *PATIENTS[["age", "weight"]].median().tolist()]],
    "mean and deviation in one cell": [["Mean (SD)", None, "54.1 (20.2)", "75.0 (11.8)"]],
    "German": [["Gesamt", None, *SUMS]],
    "Japanese": [["合計", None, *SUMS]],
    "label in a category column": [[None, "Summe", *SUMS]],
    "numbered total": [[121, "All", *SUMS]],
    "count of each column": [["N", 120, 120, 120]],
    "stale total": [["Total", None, 9999, 12345.6]],
    "dashes then total": [["---"] * 4, ["Total", None, *SUMS]],
    "units": [[None, None, "years", "kg"]],
    "one cell": [["Source: ward census, exported 2024-01-31", None, None, None]],
    "footnotes": [[None] * 4, ["Confidential", None, None, None], ["* measured at admission", None, None, None]],
}


@pytest.fixture(params=[".csv", ".xlsx"])
def read_rows(request, tmp_path):
    """Save rows, the header among them, in each format. Return the table that is read and its notes."""

    def save_and_read(rows):
        path = tmp_path / f"in{request.param}"
        frame = pd.DataFrame(rows, dtype=object)
        (frame.to_csv if request.param == ".csv" else frame.to_excel)(path, header=False, index=False)
        notes = []
        return read_table(path, note_callback=notes.append), notes

    return save_and_read


def list_rows(frame):
    return [list(frame), *frame.astype(object).to_numpy().tolist()]


@pytest.mark.parametrize("footer", FOOTERS)
def test_footer_is_skipped_with_a_note(read_rows, footer):
    expected, _ = read_rows(list_rows(PATIENTS))
    table, notes = read_rows(list_rows(PATIENTS) + FOOTERS[footer])
    assert table.equals(expected, check_metadata=True)
    assert len(notes) == 1
    assert f"skipped {sum(map(any, FOOTERS[footer]))} row" in notes[0]


@pytest.mark.parametrize("columns", [["age", "weight"], ["sex", "age", "weight"]])
def test_total_is_skipped_without_an_identifier_column(read_rows, columns):
    table, _ = read_rows([*list_rows(PATIENTS[columns]), ["Total", *SUMS][-len(columns) :]])
    assert len(table) == ROW_COUNT


def test_total_below_name_column_is_skipped(read_rows):
    table, _ = read_rows([*list_rows(PATIENTS.assign(id=NAMES)), ["Total", None, *SUMS]])
    assert table["id"].to_pylist() == NAMES


def test_ambiguous_units_row_is_rejected(read_rows):
    header, *data_rows = list_rows(PATIENTS.assign(id=NAMES))
    with pytest.raises(ScoehrError, match="a second header row or a patient"):
        read_rows([header, ["Surname", None, "years", "kg"], *data_rows])


@pytest.mark.parametrize(
    "row",
    [[None, None, "years", "kg"], [None, None, "-", "$"], ["-", "M/F", "(y)", "kg/m2"], ["--", "---", "---", "------"]],
)
def test_units_row_is_skipped_with_note(read_rows, row):
    header, *data_rows = list_rows(PATIENTS)
    expected, _ = read_rows([header, *data_rows])
    table, notes = read_rows([header, row, *data_rows])
    assert table.equals(expected, check_metadata=True)
    assert "skipped 1 row of units" in notes[0]


@pytest.mark.parametrize("row_index", [1, ROW_COUNT + 1])
@pytest.mark.parametrize(
    "row",
    [
        [121, None, None, None],
        ["A17", None, None, None],
        [None, "F", 54, 70.5],
        [None, None, 54, 70.5],
        [121, "X", 54, 70.5],
        [121, None, "refused", "not done"],
        [None, "F", "refused", "not done"],
        ["pending", "F", 54, 70.5],
        ["pending", None, 33, 91.4],
        [121, None, 999, 999],
        [121, None, round(MEANS[0]), round(MEANS[1], 1)],
        [121, None, *MEANS],
        [121, "M", ">89", "<30"],
    ],
    ids=str,
)
def test_unusual_patient_is_kept(read_rows, row, row_index):
    rows = list_rows(PATIENTS)
    rows.insert(row_index, row)
    table, notes = read_rows(rows)
    assert (len(table), notes) == (ROW_COUNT + 1, [])


def test_patient_above_a_total_is_kept(read_rows):
    table, _ = read_rows([*list_rows(PATIENTS), [None, None, 50, None], ["Total", None, SUMS[0] + 50, SUMS[1]]])
    assert table["age"].to_pylist()[ROW_COUNT:] in ([50], ["50"])


def test_random_tables_lose_no_row(tmp_path):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        row_count = int(rng.integers(4, 80))
        frame = make_patients(seed, row_count).assign(
            events=rng.poisson(0.1, row_count),
            cost=rng.lognormal(5, 2, row_count).round(2),
            diagnosis=rng.choice(["Asthma", "Gout", "Heart failure", "Stroke"], row_count, p=[0.5, 0.4, 0.05, 0.05]),
        )
        frame = frame[rng.choice(frame.columns, rng.integers(2, 5), replace=False)]
        frame.mask(rng.random(frame.shape) < 0.03).dropna(how="all").to_csv(tmp_path / "in.csv", index=False)
        assert len(read_table(tmp_path / "in.csv")) == len(pd.read_csv(tmp_path / "in.csv")), seed


def test_total_with_decimal_commas_is_skipped(tmp_path):
    total = f"{SUMS[1]:,.1f}".translate(str.maketrans(",.", ".,"))
    (tmp_path / "in.csv").write_text(PATIENTS.to_csv(sep=";", decimal=",", index=False) + f";;;{total}\n")
    assert read_table(tmp_path / "in.csv")["weight"].cast("double").to_pylist() == PATIENTS["weight"].tolist()


@pytest.mark.parametrize("footer", ["End of report\n", "\nExported by the registry, ward 3\n# 120 records\n"])
def test_footer_with_fewer_cells_is_skipped(tmp_path, footer):
    (tmp_path / "in.csv").write_text("Ward 3\n\n" + PATIENTS.to_csv(index=False).replace("\n7,", "\n\n7,") + footer)
    assert read_table(tmp_path / "in.csv")["id"].cast("int64").to_pylist() == PATIENTS["id"].tolist()


@pytest.mark.parametrize(
    ("original_text", "replacement_text"), [("\n60,", "\ncontinued\n60,"), ("\n120,", "\n121,F\n120,")]
)
def test_short_row_among_patients_is_rejected(tmp_path, original_text, replacement_text):
    (tmp_path / "in.csv").write_text(PATIENTS.to_csv(index=False).replace(original_text, replacement_text))
    with pytest.raises(ScoehrError, match="cells, but the header has 4"):
        read_table(tmp_path / "in.csv")


@pytest.mark.parametrize(
    "comments",
    [
        [["#Identifier", "Sex", "Age", "Weight"], ["#NUMBER", "STRING", "NUMBER", "NUMBER"], ["#1", "1", "1", "1"]],
        [["#Key", "Recorded sex", "Age in years", "Weight in kg"]],
        [["# exported: 2024-01-31", None, None, None]],
    ],
)
def test_comment_rows_above_the_header_are_skipped(read_rows, comments):
    table, notes = read_rows(comments + list_rows(PATIENTS))
    assert (table.column_names, len(table)) == (list(PATIENTS), ROW_COUNT)
    assert f"skipped {len(comments)} row" in notes[0]


@pytest.mark.parametrize("comments", ['# a, "quote\n', "# site: 3, ward: 4, year: 2024\n" * 100])
def test_comment_lines_are_not_parsed_as_rows(tmp_path, comments):
    (tmp_path / "in.csv").write_text(comments + PATIENTS.to_csv(index=False))
    assert read_table(tmp_path / "in.csv").shape == PATIENTS.shape


@pytest.mark.parametrize("name", ["#", "#id"])
def test_header_may_start_with_hash(read_rows, name):
    table, _ = read_rows([["## version 2", None, None, None], *list_rows(PATIENTS.rename(columns={"id": name}))])
    assert (table.column_names[0], len(table)) == (name, ROW_COUNT)


def test_single_column_header_may_start_with_hash(read_rows):
    table, _ = read_rows(list_rows(PATIENTS[["sex"]].add_prefix("#")))
    assert table.to_pydict() == {"#sex": PATIENTS["sex"].tolist()}


@pytest.mark.parametrize("statistic", ["sum", "mean"])
@pytest.mark.parametrize("label", ["Subtotal", "{} Ergebnis", None])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_subtotals_between_groups_are_skipped(tmp_path, statistic, label, suffix):
    rows = []
    for sex, group in PATIENTS.groupby("sex"):
        rows += [*group.to_numpy().tolist(), [label and label.format(sex), sex, None, group.weight.agg(statistic)]]
    frame = pd.DataFrame([*rows, ["All", None, *SUMS]], columns=PATIENTS.columns).round(2)
    path = tmp_path / f"in{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(path, index=False)
    notes = []
    assert sorted(map(int, read_table(path, note_callback=notes.append)["id"].to_pylist())) == PATIENTS["id"].tolist()
    assert notes[-1].endswith("skipped 3 rows of subtotals and totals.")


def test_patients_without_an_identifier_are_not_subtotals(tmp_path):
    frame = PATIENTS.assign(id=PATIENTS["id"].mask(PATIENTS["id"] % 10 == 0), constant=1, flag=0)
    frame.to_csv(tmp_path / "in.csv", index=False)
    assert len(read_table(tmp_path / "in.csv")) == ROW_COUNT


@pytest.mark.parametrize(
    ("index", "line"),
    [(1, f"Total,,{SUMS[0]},{SUMS[1]}"), (60, "Page 1 of 2,,,"), (ROW_COUNT + 1, f"{ROW_COUNT},,,")],
)
def test_leading_total_caption_and_count_are_skipped(tmp_path, index, line):
    lines = PATIENTS.to_csv(index=False).splitlines()
    lines.insert(index, line)
    (tmp_path / "in.csv").write_text("\n".join(lines))
    notes = []
    table = read_table(tmp_path / "in.csv", note_callback=notes.append)
    assert list(map(int, table["id"].to_pylist())) == PATIENTS["id"].tolist()
    assert len(notes) == 1
    assert "skipped 1 row" in notes[0]
