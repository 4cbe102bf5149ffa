"""The base class of the constraints, and helpers for their descriptions."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from scoehr.common.formatting import format_name_list
from scoehr.common.frozen_model import FrozenModel
from scoehr.schema.column_types import ModeledType
from scoehr.schema.parsed_table import CellValue, ParsedTable

HAS_NUMBER_LABEL = "(number)"
"""The label of a value indicator in the rows that hold a number, or the result of a formula."""
EQUALITY_LABEL = "(equal)"
"""The label that replaces a number that equals a reference column's, or the result of a conditional formula."""

type SupportPredicate = Callable[[np.ndarray], bool]
"""Takes a row mask, and returns whether it selects enough distinct patients for a statement about them to be stored."""


class Constraint(FrozenModel):
    """An entry of the schema's `rules`: a predicate that each row must satisfy. `str(constraint)` describes it."""

    rule: str
    """The tag that selects the constraint in a schema file."""
    why: str | None = None
    """The evidence from which the constraint was mined. It is null for a constraint that the user declared."""

    @property
    def column_names(self) -> list[str]:
        """The columns that the constraint refers to."""
        raise NotImplementedError

    @property
    def repair_column(self) -> str:
        """The column that is changed to repair a violation."""
        return self.column_names[0]

    def find_violations(self, table: ParsedTable) -> np.ndarray:
        """Return the mask of the rows of `table` that violate the constraint, shape (row_count,)."""
        raise NotImplementedError

    def validate_column_types(self, column_types: dict[str, ModeledType]) -> str | None:
        """Return the reason why the constraint cannot apply to `column_types`, or None if it can."""
        return None

    def to_pairwise_constraints(self) -> "Sequence[Constraint]":
        """Return an equivalent set of two-column constraints, which become token masks, or none if there is none."""
        return []

    def drop_rare_values(self, is_common: Callable[[str, CellValue], bool]) -> Self | None:
        """Return the constraint without the values that are too rare to store, or None if it becomes vacuous.

        Args:
            is_common: Takes a column name and a value, and returns whether enough patients have that value.
        """
        return self

    def drop_rare_combinations(self, table: ParsedTable, has_support: SupportPredicate) -> Self | None:
        """Return the constraint without the parts that describe too few patients, or None if it becomes vacuous.

        Args:
            table: The real rows.
            has_support: Tests a mask of the rows of `table`.
        """
        return self


def format_column_list(column_names: Sequence[str], max_count: int = 4) -> str:
    """Return `column_names` as they appear in a constraint's description, abbreviated above `max_count` names."""
    return format_name_list(column_names, max_count, as_prose=True)


def format_value_list(values: Sequence[CellValue], max_count: int = 4) -> str:
    """Join `values` with "or", abbreviated to `max_count` items. None is written as "empty"."""
    texts = ["empty" if value is None else str(value) for value in values]
    if len(texts) > max_count:
        texts = [*texts[: max_count - 1], f"{len(texts) - max_count + 1} others"]
    return " or ".join(texts)
