"""Validate column names and row counts against the limits of each output format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from scoehr.common.errors import ScoehrError

MAX_SHEET_ROWS = 1_048_575
"""The row limit of an .xlsx sheet, minus the header."""


@dataclass(frozen=True)
class _ColumnNameConstraints:
    valid_name_pattern: str
    description: str
    reserved_pattern: str
    ignores_case: bool
    max_bytes: int


_SPSS_RESERVED_PATTERN = r"(?i)all|and|by|eq|ge|gt|le|lt|ne|not|or|to|with"
_STATA_RESERVED_PATTERN = (
    r"_(all|b|coef|cons|n|N|pi|pred|rc|skip)|byte|double|float|if|in|int|long|str(\d+|L)|using|with"
)
_SAS_RESERVED_PATTERN = r"(?i)_(n|error|numeric|character|all)_"
_SPSS_DESCRIPTION = "start with a letter and have at most 64 bytes of letters, digits and _ . $ # @"
_STATA_DESCRIPTION = "have at most 32 letters, digits and underscores, and not start with a digit"
_SAS_DESCRIPTION = "have at most 32 ASCII letters, digits and underscores, and not start with a digit"

_SPSS_NAME_CONSTRAINTS = _ColumnNameConstraints(
    r"[^\W\d_][\w.$#@]*", _SPSS_DESCRIPTION, _SPSS_RESERVED_PATTERN, ignores_case=True, max_bytes=64
)
_STATA_NAME_CONSTRAINTS = _ColumnNameConstraints(
    r"[^\W\d]\w{0,31}", _STATA_DESCRIPTION, _STATA_RESERVED_PATTERN, ignores_case=False, max_bytes=128
)
_SAS_NAME_CONSTRAINTS = _ColumnNameConstraints(
    r"(?a)[^\W\d]\w*", _SAS_DESCRIPTION, _SAS_RESERVED_PATTERN, ignores_case=True, max_bytes=32
)
_NAME_CONSTRAINTS_BY_SUFFIX = {
    ".sav": _SPSS_NAME_CONSTRAINTS,
    ".zsav": _SPSS_NAME_CONSTRAINTS,
    ".dta": _STATA_NAME_CONSTRAINTS,
    ".xpt": _SAS_NAME_CONSTRAINTS,
}


def require_format_limits(suffix: str, column_names: Sequence[str], row_count: int) -> None:
    """Raise an error if a file with `suffix` cannot store `column_names` or `row_count` rows."""
    if suffix == ".xlsx" and row_count > MAX_SHEET_ROWS:
        raise ScoehrError(
            f"An .xlsx sheet stores at most {MAX_SHEET_ROWS:,} rows, and the table has {row_count:,}. "
            "Write CSV or Parquet."
        )
    if suffix not in _NAME_CONSTRAINTS_BY_SUFFIX:
        return
    violation = _find_name_violation(column_names, _NAME_CONSTRAINTS_BY_SUFFIX[suffix])
    if violation:
        raise ScoehrError(f"A {suffix} file cannot store {violation}. Rename the column, or write CSV or Parquet.")


def _find_name_violation(column_names: Sequence[str], constraints: _ColumnNameConstraints) -> str | None:
    names_by_key: dict[str, str] = {}
    for name in column_names:
        if not re.fullmatch(constraints.valid_name_pattern, name) or len(name.encode()) > constraints.max_bytes:
            return f"the column {name!r}: a name must {constraints.description}"
        if re.fullmatch(constraints.reserved_pattern, name):
            return f"the column {name!r}: its name is a reserved word"
        first_name = names_by_key.setdefault(name.casefold() if constraints.ignores_case else name, name)
        if first_name != name:
            return f"both the columns {first_name!r} and {name!r}: its column names are case-insensitive"
    return None
