"""Write the reviewers' workbooks and the unblinding key, and read the ratings back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import xlsxwriter

from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri
from scoehr.io.files import read_table, write_table
from scoehr.review.records import ReviewRecord

UNBLINDING_KEY_FILENAME = "key.csv"
RECORD_COLUMN = "Record"
RATING_COLUMN = "Rating"
CONFIDENTIALITY_WARNING = (
    "These workbooks contain real patients' records. Share and store them as you would the real table."
)
_RATING_BY_LABEL = {
    **dict.fromkeys(("realistic", "yes", "y"), True),
    **dict.fromkeys(("not realistic", "unrealistic", "no", "n"), False),
}
_KEY_COLUMNS = ["reviewer", "record", "case", "source"]
_INSTRUCTIONS = (
    "Confidential: this workbook may contain real patients' records. Do not copy it or pass it on.",
    "The records may be all real, all synthetic, or any mix of the two.",
    "For each row of the Records sheet, choose under Rating whether such a patient is realistic or not realistic.",
    "Judge whether the findings fit together clinically. Work alone, and do not look the patients up.",
    "A record lists only what is present. (other) stands for a value that is too rare to show.",
)
_INSTRUCTIONS_COLUMN_WIDTH = 110
_DETAILS_COLUMN_WIDTH = 80
_COLUMN_WIDTHS = {
    RECORD_COLUMN: 12,
    "Details": _DETAILS_COLUMN_WIDTH,
    "Present": _DETAILS_COLUMN_WIDTH // 2,
    RATING_COLUMN: 14,
    "Comment": 30,
}
_CHARACTERS_PER_LINE = _DETAILS_COLUMN_WIDTH - 8
"""Less than the column width, to allow for word wrapping."""
_LINE_HEIGHT_POINTS = 15
_MAX_ROW_HEIGHT_POINTS = 409
"""Excel's limit."""


def write_review_files(
    records: Sequence[ReviewRecord], reviewer_count: int, output_directory: Path, rng: np.random.Generator
) -> None:
    """Write one workbook per reviewer, and the unblinding key.

    Each reviewer gets all records, in a different order and with different labels, so that reviewers cannot confer.

    Args:
        records: The real and synthetic records.
        reviewer_count: The number of workbooks.
        output_directory: An existing directory, which receives the key and a `workbooks` subdirectory.
        rng: The source of the labels and the orders.
    """
    nine_digit_ids = 10**8 + rng.choice(9 * 10**8, (reviewer_count, len(records)), replace=False)
    workbook_directory = output_directory / "workbooks"
    workbook_directory.mkdir(mode=0o700)
    key_rows = []
    case_numbers = rng.permutation(len(records)) + 1
    for reviewer_number, record_ids in enumerate(nine_digit_ids, 1):
        reviewer = f"reviewer-{reviewer_number}"
        records_by_label = {}
        for index in rng.permutation(len(records)).tolist():
            label = f"R{record_ids[index]}"
            records_by_label[label] = records[index]
            source = "real" if records[index].is_real else "synthetic"
            key_rows.append((reviewer, label, f"case-{case_numbers[index]}", source))
        _write_workbook(records_by_label, workbook_directory / f"{reviewer}.xlsx")
    key = pa.table(list(zip(*key_rows, strict=True)), names=_KEY_COLUMNS)
    write_table(key, output_directory / UNBLINDING_KEY_FILENAME)


def _write_workbook(records_by_label: dict[str, ReviewRecord], path: Path) -> None:
    with xlsxwriter.Workbook(
        path, {"in_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    ) as workbook:
        cell_format = workbook.add_format({"text_wrap": True, "valign": "top", "bottom": 4})
        header_format = workbook.add_format({"bold": True})
        instructions_sheet = workbook.add_worksheet("Instructions")
        instructions_sheet.set_column(0, 0, _INSTRUCTIONS_COLUMN_WIDTH)
        instructions_sheet.write_column(0, 0, _INSTRUCTIONS)
        sheet = workbook.add_worksheet("Records")
        sheet.write_row(0, 0, list(_COLUMN_WIDTHS), header_format)
        sheet.freeze_panes(1, 0)
        for column_index, width in enumerate(_COLUMN_WIDTHS.values()):
            sheet.set_column(column_index, column_index, width)
        for row_index, (label, record) in enumerate(records_by_label.items(), 1):
            error_code = sheet.write_row(
                row_index, 0, [label, record.details_text, record.positive_findings, "", ""], cell_format
            )
            if error_code:
                raise ScoehrError("A record exceeds a spreadsheet cell's limit of 32,767 characters. Remove columns.")
            line_count = max(len(record.details_text), 2 * len(record.positive_findings)) // _CHARACTERS_PER_LINE + 2
            sheet.set_row(row_index, min(line_count * _LINE_HEIGHT_POINTS, _MAX_ROW_HEIGHT_POINTS))
        rating_index = list(_COLUMN_WIDTHS).index(RATING_COLUMN)
        dropdown = {"validate": "list", "source": ["realistic", "not realistic"]}
        sheet.data_validation(1, rating_index, len(records_by_label), rating_index, dropdown)


@dataclass(frozen=True)
class ReviewRatings:
    """The unblinded ratings of all reviewers."""

    realism_votes: pd.DataFrame
    """A row for each case and a column for each reviewer: 1, 0, or NaN where it was left blank."""
    real_case_mask: np.ndarray
    """Whether each case is real, shape (case_count,)."""


def _read_text_columns(location: PathOrUri, names: Sequence[str], file_description: str) -> pd.DataFrame:
    """Read the columns `names` as text, matching the headers case-insensitively."""
    table = read_table(location, note_callback=lambda note: None)  # the Instructions sheet needs no note
    names_by_lowercase = {name.lower(): name for name in table.column_names}
    text_columns = {}
    for name in names:
        if name.lower() not in names_by_lowercase:
            raise ScoehrError(
                f"{location} has no column {name!r}, so it is not {file_description} from `scoehr review make`."
            )
        text_columns[name] = table[names_by_lowercase[name.lower()]].cast(pa.string()).fill_null("").to_pandas()
    return pd.DataFrame(text_columns)


def read_ratings(workbooks: Sequence[PathOrUri], key_file: PathOrUri) -> ReviewRatings:
    """Read and unblind the ratings.

    Records are matched by their labels, so a workbook may have been renamed, sorted or saved in another format.

    Args:
        workbooks: The completed workbooks.
        key_file: The unblinding key that was written with them.

    Raises:
        ScoehrError: If the key is invalid, or a workbook is unrated, repeated, or has an invalid record or rating.
    """
    key = _read_text_columns(key_file, _KEY_COLUMNS, "a key").set_index("record")
    if key.index.has_duplicates or not key["source"].isin(["real", "synthetic"]).all():
        raise ScoehrError(
            f"{key_file} has been changed: it repeats a record, or has a source other than 'real' or 'synthetic'."
        )
    source_by_case = key.groupby("case")["source"].first()
    votes_by_reviewer = {}
    for location in workbooks:
        answers = _read_answers(location, key.index, key_file)
        for reviewer, reviewer_key in key.loc[answers.index].groupby("reviewer"):
            if reviewer in votes_by_reviewer:
                raise ScoehrError(
                    f"{location} is a second copy of {reviewer}'s workbook. Each reviewer needs their own."
                )
            reviewer_votes = answers[reviewer_key.index].map(_RATING_BY_LABEL).astype(float)
            votes_by_reviewer[reviewer] = reviewer_votes.set_axis(reviewer_key["case"])
    votes = pd.DataFrame(votes_by_reviewer).reindex(source_by_case.index).sort_index(axis=1)
    return ReviewRatings(votes, (source_by_case == "real").to_numpy())


def _read_answers(location: PathOrUri, record_labels: pd.Index, key_file: PathOrUri) -> pd.Series:
    """Return one workbook's non-blank ratings by record label, as keys of `_RATING_BY_LABEL`."""
    sheet = _read_text_columns(location, [RECORD_COLUMN, RATING_COLUMN], "a workbook").set_index(RECORD_COLUMN)
    answers = sheet[RATING_COLUMN].str.lower().str.split().str.join(" ").drop("", errors="ignore")
    if not answers.index.isin(record_labels).all():
        raise ScoehrError(f"{location} has records that are not in {key_file}. Is it from another review?")
    if answers.index.has_duplicates:
        raise ScoehrError(f"{location} has record {answers.index[answers.index.duplicated()][0]} twice.")
    answers = answers[answers != ""]
    if answers.empty:
        raise ScoehrError(f"{location} has no ratings yet.")
    invalid_labels = answers.index[~answers.isin(_RATING_BY_LABEL)]
    if len(invalid_labels):
        raise ScoehrError(
            f"{location}: the rating of record {invalid_labels[0]} must be 'realistic' or 'not realistic'."
        )
    return answers
