"""Parse a user's `COL=VALUE` expression into a binary target."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from scoehr.common.column_expression import split_column_expression
from scoehr.common.errors import ScoehrError, require_columns
from scoehr.metrics.data.encoded_table import EncodedTable, canonicalize_label


def get_column_index(name: str, train: EncodedTable, column_names: Sequence[str], option_name: str) -> int:
    """Return the index in `train` of column `name`, one of `column_names`, or raise an error about `option_name`."""
    encoded_names = [column.name for column in train.columns]
    require_columns([name], [*column_names, *encoded_names], option_name)
    if name not in encoded_names:
        raise ScoehrError(
            f"{option_name} names the column {name!r}, which cannot be modeled: it is withheld, is absent from the"
            " synthetic table, or is a code list."
        )
    return encoded_names.index(name)


def _infer_positive_value(train: EncodedTable, column_index: int, option_name: str) -> str:
    """Return the default positive class of a column.

    For a binary column, that is the larger number, a flag's true value, or else the rarer category. A `--target` with
    more categories is its most frequent category, one-vs-rest.
    """
    column = train.columns[column_index]
    codes = train.codes[column_index]
    if column.scaler and len(np.unique(train.scaled_values[column_index][codes == 0])) == 2:
        return column.format_number(column.scaler.minimum + column.scaler.value_range)
    if column.positive_code is not None:
        return column.get_label(column.positive_code)
    if not column.scaler:
        non_missing_codes = [code for label, code in column.code_by_label.items() if label is not None]
        if len(non_missing_codes) == 2:
            return column.get_label(non_missing_codes[1])
        if non_missing_codes and option_name == "--target":
            return column.get_label(max(non_missing_codes, key=lambda code: np.count_nonzero(codes == code)))
    raise ScoehrError(
        f"{option_name} {column.name!r} does not have two values. Specify the positive class as '{column.name}=VALUE'."
    )


@dataclass(frozen=True)
class BinaryTarget:
    """The predicate that a column equals one value."""

    name: str
    column_index: int
    positive_code: int
    """The value's code, or -1 if the value is not one of the column's categories."""
    positive_scaled_value: float | None
    """The scaled value, if it is a number. It then takes precedence over `positive_code`."""
    time_index: int | None = None
    """The column of follow-up times. It is part of the outcome, and so is not a predictor."""

    @classmethod
    def from_column_value(cls, train: EncodedTable, column_index: int, value: str | None) -> Self:
        """Create the predicate that column `column_index` of `train` equals `value`. None means missing."""
        column = train.columns[column_index]
        code = column.code_by_label.get(canonicalize_label(value), -1)
        scaled_value = None
        if code < 0 and column.scaler and value:
            with suppress(ValueError):
                scaled_value = float(column.scaler.scale_values(np.array(float(value))))
                code = 0
        return cls(f"{column.name} = {value}", column_index, code, scaled_value)

    @classmethod
    def parse_expression(
        cls, expression: str, train: EncodedTable, column_names: Sequence[str], option_name: str
    ) -> Self:
        """Parse a predicate, and check that a training row satisfies it.

        Args:
            expression: `COL` or `COL=VALUE`. Both parts may contain `=`; the longest matching column name is used.
            train: The encoded training table.
            column_names: All columns of the training table, including those that are not encoded.
            option_name: The CLI flag to name in error messages.
        """
        candidate_names = [*column_names, *(column.name for column in train.columns)]
        column_name, value = split_column_expression(expression, candidate_names)
        column_index = get_column_index(column_name, train, column_names, option_name)
        if value is None:
            value = _infer_positive_value(train, column_index, option_name)
        target = cls.from_column_value(train, column_index, value)
        if not target.match_rows(train).any():
            raise ScoehrError(
                f"{option_name} {expression!r} matches no patient, or fewer than the privacy threshold k. Check the"
                " value."
            )
        return target

    def match_rows(self, table: EncodedTable) -> np.ndarray:
        """Return whether each row of `table` satisfies the predicate, shape (row_count,)."""
        if self.positive_scaled_value is None:
            return table.codes[self.column_index].astype(int) == self.positive_code
        return table.scaled_values[self.column_index] == self.positive_scaled_value

    def extract_labeled_rows(self, table: EncodedTable) -> tuple[EncodedTable, np.ndarray]:
        """Return the rows of `table` whose target is not missing, and their boolean labels."""
        missing_code = table.columns[self.column_index].code_by_label.get(None)
        if missing_code is not None:
            table = table.take_rows(np.flatnonzero(table.codes[self.column_index] != missing_code))
        return table, self.match_rows(table)

    def select_predictors(self, table: EncodedTable) -> EncodedTable:
        """Return `table` without the columns of the outcome."""
        outcome_indices = (self.column_index, self.time_index)
        return table.select_columns([index for index in range(len(table.columns)) if index not in outcome_indices])
