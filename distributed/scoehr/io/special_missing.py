"""Convert the special missing values of Stata (`.a` to `.z`) and SAS (`.A` to `.Z` and `._`) to and from levels.

A column with special missing values is read as text, and each of them becomes a level in the notation of its program.
The same applies to an SPSS date column with user-missing codes.
"""

import string

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.number_parsing import NUMBER_PATTERN
from scoehr.common.parsed_column import RARE_LABEL
from scoehr.io.file_metadata import SPECIAL_MISSING_PATTERN, FormatFamily
from scoehr.io.string_columns import has_any_match, has_only_matches, match_regex


def format_missing_code(code: float | None) -> str | None:
    """Return the level that represents the SPSS user-missing `code`, such as `-99`."""
    return None if code is None else np.format_float_positional(code, trim="-")


def merge_missing_tags(values: pa.Array, tags: np.ndarray) -> pa.Array:
    """Return `values` as text, with `.a` in each row where `tags`, shape (row_count,), is `a`. Other tags are empty."""
    return merge_missing_labels(values, pa.array(np.char.add(".", tags), mask=tags == ""))


def merge_missing_labels(values: pa.Array, levels: pa.Array) -> pa.Array:
    """Return `values` as text, with the text of `levels` in each row where that is not null."""
    return pc.coalesce(levels, pc.replace_substring_regex(values.cast(pa.string()), r"(:\d\d)\.0+$", r"\1"))


def split_missing_tags(
    column: pa.ChunkedArray, source_family: FormatFamily, target_family: FormatFamily
) -> tuple[pa.ChunkedArray, dict[str, str]] | None:
    """Invert `merge_missing_labels`: separate the special missing values from the numbers or dates of a column.

    Args:
        column: A column that was read as text.
        source_family: The format family of the source file.
        target_family: The format family of the output file.

    Returns:
        The typed values and the tag letter of each special level, or None if `column` contains other text.
    """
    special_pattern = NUMBER_PATTERN if source_family == "spss" else SPECIAL_MISSING_PATTERN
    is_special = pc.or_(match_regex(column, special_pattern), pc.equal(column, RARE_LABEL))
    values = pc.if_else(is_special, None, column)
    levels = sorted(column.filter(is_special).unique().to_pylist())
    tags_by_level = _assign_missing_tags(levels, source_family, target_family)
    if has_only_matches(values, NUMBER_PATTERN):
        return values.cast(pa.float64()), tags_by_level
    try:
        if has_only_matches(values, r"^\d\d:\d\d:\d\d"):
            timestamps = pc.binary_join_element_wise("1970-01-01", values, " ").cast(pa.timestamp("us"))
            return timestamps.cast(pa.time64("us")), tags_by_level
        return values.cast(pa.timestamp("us") if has_any_match(values, ":") else pa.date32()), tags_by_level
    except pa.ArrowInvalid:
        return None


def _assign_missing_tags(levels: list[str], source_family: FormatFamily, target_family: FormatFamily) -> dict[str, str]:
    """Map each of `levels` to a tag letter of `target_family`, keeping its own letter where that is valid."""
    letters: str = string.ascii_lowercase if target_family == "stata" else string.ascii_uppercase + "_"
    tags_by_level: dict[str, str]
    if source_family == "spss":  # user-missing codes are numbers, so letters are assigned in order
        tags_by_level = {level: letters[min(index, len(letters) - 1)] for index, level in enumerate(levels)}
    else:
        tags_by_level = {level: level[1].lower() if target_family == "stata" else level[1].upper() for level in levels}
    unused_letters = [letter for letter in letters if letter not in tags_by_level.values()] or [letters[-1]]
    for level in levels:
        if level == RARE_LABEL:
            tags_by_level[level] = unused_letters[-1]
        elif tags_by_level[level] not in letters:
            tags_by_level[level] = unused_letters[0]
    return tags_by_level
