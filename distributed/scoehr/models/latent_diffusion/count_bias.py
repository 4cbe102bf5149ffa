"""A logit bias that depends on how many flags of a group, such as chief complaints or medicines, are already set.

Each pair of such flags is too rare to show that nearly every visit has exactly one complaint, or that most have no
medicine. The decoder therefore counts a group's flags while it samples them, and the count biases the next flag.
"""

import torch
from torch import Tensor, nn

from scoehr.config.features import FeatureSpec

COUNT_BIN_COUNT = 24
"""Higher counts use the bias of the last bin."""


class CountBias(nn.Module):
    """Applies the biases during sampling. They are not part of the training loss: only calibration sets them."""

    def __init__(self, feature_spec: FeatureSpec) -> None:
        super().__init__()
        self.flag_groups = feature_spec.flag_groups
        flags = [(column, group) for group, columns in enumerate(self.flag_groups) for column in columns]
        self.group_and_row_by_column = {column: (group, row) for row, (column, group) in enumerate(flags)}
        self.logit_biases = nn.Buffer(torch.zeros(len(flags), COUNT_BIN_COUNT), persistent=bool(flags))

    def initialize_counts(self, row_count: int) -> Tensor:
        """Return zero counts, shape (flag groups, `row_count`)."""
        return self.logit_biases.new_zeros(len(self.flag_groups), row_count, dtype=torch.long)

    def apply_bias(self, column: int, counts: Tensor, logits: Tensor) -> None:
        """Add the bias for `counts` to the `logits` of `column`, shape (column's tokens, rows), if it is in a group."""
        if column in self.group_and_row_by_column:
            group, bias_row = self.group_and_row_by_column[column]
            logits += self.logit_biases[bias_row].index_select(0, counts[group])

    def update_counts(self, column: int, counts: Tensor, is_set: Tensor) -> None:
        """Add `is_set`, shape (rows,), to the `counts` of the group of `column`, if it is in one."""
        if column in self.group_and_row_by_column:
            group, _ = self.group_and_row_by_column[column]
            counts[group].add_(is_set).clamp_(max=COUNT_BIN_COUNT - 1)
