"""Prepare the emergency department visits of Hong, Haimovich and Taylor (2018) with the paper's column groups."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable

import pandas as pd

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.storage import PathOrUri, resolve_filesystem
from scoehr.datasets import PreparedDataset
from scoehr.io.dataframes import convert_frame_to_arrow
from scoehr.io.files import read_table

PAPER_COLUMN_GROUPS = ("demographics", "arrival", "outcome", "usage", "complaint", "history", "medications")
OPTIONAL_COLUMN_GROUPS = ("triage", "vitals", "imaging", "past-vitals", "labs")

_COLUMN_GROUP_PATTERNS = {
    "demographics": r"age|gender|ethnicity|race|lang|religion|maritalstatus|employstatus|insurance_status",
    "arrival": r"arrivalmonth|arrivalday|arrivalhour_bin",
    "outcome": r"disposition",
    "usage": r"previousdispo|n_edvisits|n_admissions|n_surgeries",
    "complaint": r"cc_.*",
    "medications": r"meds_.*",
    "triage": r"dep_name|esi|arrivalmode",
    "vitals": r"triage_vital_.*",
    "imaging": r"(cxr|echo|ekg|headct|mri|other(ct|img|us|xr))_count",
    "past-vitals": r"(pulse|resp|spo2|temp|sbp|dbp|o2_device)_(last|min|max|median)",
    "labs": r".*_(last|min|max|median|npos|count)",
}
_HISTORY_BOUNDARY_COLUMNS = ("2ndarymalig", "whtblooddx")
"""The first and last columns of past medical history, whose names have no common pattern."""


def assign_column_groups(column_names: list[str]) -> dict[str, str]:
    """Return the group of each of `column_names`, which must be in the published order. Unknown names are omitted."""
    require_columns([*_HISTORY_BOUNDARY_COLUMNS, "disposition"], column_names, "The recipe for the Yale table")
    first_index, last_index = map(column_names.index, _HISTORY_BOUNDARY_COLUMNS)
    history_columns = set(column_names[first_index : last_index + 1])
    group_by_column = {}
    for name in column_names:
        matching_groups = (group for group, pattern in _COLUMN_GROUP_PATTERNS.items() if re.fullmatch(pattern, name))
        default_group = "history" if name in history_columns else None
        if group := next(matching_groups, default_group):
            group_by_column[name] = group
    return group_by_column


def prepare_yale(source: PathOrUri, extra_groups: Iterable[str] = ()) -> PreparedDataset:
    """Select the paper's columns from the Yale emergency department table.

    Args:
        source: The published R workspace (`.RData` or `.rda`), or the same table in a supported file format.
        extra_groups: The groups of `OPTIONAL_COLUMN_GROUPS` to include in addition to `PAPER_COLUMN_GROUPS`.

    Raises:
        ScoehrError: If a group is unknown, or `source` cannot be read or is not the Yale table.
    """
    requested_groups = [*PAPER_COLUMN_GROUPS, *extra_groups]
    for group in requested_groups:
        if group not in PAPER_COLUMN_GROUPS + OPTIONAL_COLUMN_GROUPS:
            raise ScoehrError(
                f"--with {group} is not a column group. The optional groups are {', '.join(OPTIONAL_COLUMN_GROUPS)}."
            )
    is_rdata = str(source).lower().endswith((".rdata", ".rda"))
    full_table = _read_rdata(source) if is_rdata else read_table(source)
    column_names = list(full_table.columns if is_rdata else full_table.column_names)
    group_by_column = {
        name: group for name, group in assign_column_groups(column_names).items() if group in requested_groups
    }
    selected_names = list(group_by_column)
    table = convert_frame_to_arrow(full_table[selected_names]) if is_rdata else full_table.select(selected_names)
    column_counts = Counter(group_by_column.values())
    summary = ", ".join(f"{group} {column_counts[group]}" for group in dict.fromkeys(requested_groups))
    return PreparedDataset(table, [f"Kept {len(selected_names):,} of {len(column_names):,} columns: {summary}."])


def _read_rdata(source: PathOrUri) -> pd.DataFrame:
    """Return the largest data frame in an R workspace. The parser executes no code from the file."""
    import rdata

    filesystem, path = resolve_filesystem(source)
    if not filesystem.get_file_info(path).is_file:
        raise ScoehrError(f"There is no file at {source}.")
    with filesystem.open_input_file(path) as file:
        content = file.read()
    try:
        with warnings.catch_warnings(action="ignore"):  # rdata warns about each R class that it cannot convert
            workspace = rdata.conversion.convert(rdata.parser.parse_data(content), default_encoding="utf-8")
    except MemoryError:
        raise
    except Exception:  # rdata has no exception class of its own, and raises arbitrary errors on invalid input
        raise ScoehrError(f"Cannot read {source}: it is corrupt, or not an R workspace.") from None
    objects = workspace.values() if isinstance(workspace, dict) else ()
    frames = [value for value in objects if isinstance(value, pd.DataFrame)]
    if not frames:
        raise ScoehrError(f"{source} contains no data frame.")
    return max(frames, key=lambda frame: frame.size).rename(columns=str)
