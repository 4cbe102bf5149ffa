"""Find the token column that determines which cells of a continuous column have a number.

The model generates a value for every cell, but the output uses only some. Usually the column's own token decides. With
a rule, another column's does, as for a result that exists only if its test was ordered.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scoehr.config.features import FeatureSpec
from scoehr.models.batch import Batch

MAX_ERROR_FRACTION = 0.02
_MAX_ROW_COUNT = 8192


class PresenceRule(NamedTuple):
    """The tokens at which a continuous column has a number."""

    token_column: int
    is_numeric: np.ndarray
    """Whether the cell has a number, for each token of `token_column`."""


@dataclass(frozen=True)
class NumericPresence:
    """Where the continuous columns have numbers."""

    column_count: int
    rules: dict[int, PresenceRule]
    """By continuous column. A column that always has a number has no rule."""
    unexplained_columns: set[int]
    """The columns whose cells without a number no token column predicts."""

    @classmethod
    def from_rows(cls, rows: Batch, feature_spec: FeatureSpec) -> Self:
        """Infer the rules from the real `rows`, where a cell without a number has the quantile interval [0, 1]."""
        tokens = rows["tokens"][:_MAX_ROW_COUNT].T.long().clamp(min=0).cpu().numpy()
        has_numbers = (rows["quantiles"][:_MAX_ROW_COUNT].diff()[..., 0].T < 1).cpu().numpy()
        rules = {}
        unexplained_columns = set()
        for column, indicator_column in enumerate(feature_spec.continuous_indicator_columns):
            has_number = has_numbers[column]
            candidates = []
            if indicator_column >= 0:
                is_first_token = np.arange(len(feature_spec.token_frequencies[indicator_column])) == 0
                candidates.append(PresenceRule(indicator_column, is_first_token))
            elif has_number.all():
                continue
            if not candidates or _compute_error_fraction(candidates[0], tokens, has_number) > MAX_ERROR_FRACTION:
                for token_column, frequencies in enumerate(feature_spec.token_frequencies):
                    votes = np.bincount(tokens[token_column], 2 * has_number - 1, len(frequencies))
                    candidates.append(PresenceRule(token_column, votes >= 0))
            errors = [_compute_error_fraction(rule, tokens, has_number) for rule in candidates]
            if min(errors, default=1 - has_number.mean()) > MAX_ERROR_FRACTION:
                unexplained_columns.add(column)
                if indicator_column >= 0:
                    rules[column] = candidates[0]
            elif candidates:
                rules[column] = candidates[np.argmin(errors)]
        return cls(len(has_numbers), rules, unexplained_columns)

    def find_numeric_cells(self, tokens: Tensor) -> Tensor:
        """Return whether each continuous cell has a number, shape (rows, columns), given the rows' `tokens`."""
        is_numeric = torch.ones(len(tokens), self.column_count, dtype=torch.bool, device=tokens.device)
        for column, rule in self.rules.items():
            table = torch.from_numpy(rule.is_numeric).to(tokens.device)
            is_numeric[:, column] = table[tokens[:, rule.token_column].long()]
        return is_numeric


def _compute_error_fraction(rule: PresenceRule, tokens: np.ndarray, has_number: np.ndarray) -> float:
    return float(np.mean(rule.is_numeric[tokens[rule.token_column]] != has_number))
