"""Sparse terms that restore the associations that regularized training shrinks. Only calibration sets them.

A *regressor* is a function of one column. As a row is generated, its regressors collect in a matrix whose first entry
is the constant 1. A *source* is the product of two regressors of earlier columns, of which one is usually that
constant. A weighted sum of sources shifts a continuous column's value, or tilts a token column's distribution along
the column's own regressors.
"""

from typing import Any

import torch
from torch import Tensor, nn

from scoehr.config.regressors import KNOT_Z_SCORES

CONSTANT_REGRESSOR = 0


class ColumnCorrection(nn.Module):
    """The regressors and the terms of one column.

    Args:
        regressor_indices: The rows of the column's regressors in the regressor matrix, shape (regressors,).
        regressor_table: Their values by token or by knot, shape (regressors, tokens or knots).
        source_indices: The factors of each source, shape (1, sources), or (2, sources) if any is an interaction.
        weights: Shape (regressors, sources).
        response: For a token column, the change in each logit per unit of each regressor's weighted sum, shape
            (logits, regressors). For a continuous column, the change in the state per unit of shift, shape (state size,
            1). Later columns and the latent move along their regression on the column, so that a tight relationship
            between two columns survives a shift of one.
        masked_indices: The rows of the continuous regressors whose cells this token column marks as missing.
        mask_table: For each of those and each token, 1 if the cell has a number, or else 0.
    """

    def __init__(
        self,
        regressor_indices: Tensor,
        regressor_table: Tensor,
        source_indices: Tensor,
        weights: Tensor,
        response: Tensor,
        masked_indices: Tensor,
        mask_table: Tensor,
    ) -> None:
        super().__init__()
        self.regressor_indices = nn.Buffer(regressor_indices)
        self.regressor_table = nn.Buffer(regressor_table)
        self.source_indices = nn.Buffer(source_indices)
        self.weights = nn.Buffer(weights)
        self.response = nn.Buffer(response)
        self.masked_indices = nn.Buffer(masked_indices)
        self.mask_table = nn.Buffer(mask_table)

    def compute_sources(self, regressors: Tensor) -> Tensor:
        """Map the regressor matrix, shape (all regressors, rows), to shape (sources, rows)."""
        sources = regressors.index_select(0, self.source_indices[0])
        if len(self.source_indices) > 1:
            sources *= regressors.index_select(0, self.source_indices[1])
        return sources


class RowCorrector:
    """Applies the corrections to one batch, column by column.

    Args:
        correction: The model's corrections.
        row_count: The number of rows.
        device: Their device.
    """

    def __init__(self, correction: "AssociationCorrection", row_count: int, device: torch.device) -> None:
        self.latent_size = correction.latent_size
        self.continuous_columns = correction.get_columns(is_continuous=True)
        self.token_columns = correction.get_columns(is_continuous=False)
        columns = (*self.continuous_columns.values(), *self.token_columns.values())
        regressor_count = 1 + sum(len(column.regressor_indices) for column in columns)
        self.regressors = torch.empty(regressor_count, row_count, device=device)
        self.regressors[CONSTANT_REGRESSOR] = 1

    def shift_states(self, states: Tensor, is_unobserved: Tensor | None = None) -> None:
        """Correct `states`, shape (rows, state size), in place, and store the regressors of their values.

        `is_unobserved` has the same shape. Where it is false, the state is not changed.
        """
        for index, column in self.continuous_columns.items():
            values = states[:, self.latent_size + index]
            if column.weights.numel():
                shifts = self._compute_shifts(index, values)
                changes = shifts[:, None] * column.response.T
                if is_unobserved is not None:
                    changes *= is_unobserved & is_unobserved[:, self.latent_size + index, None]
                states += changes
            self._record_value(index, values)

    def record_states(self, states: Tensor) -> None:
        """Store the regressors of the values in `states`, shape (rows, state size), which are already corrected."""
        for index in self.continuous_columns:
            self._record_value(index, states[:, self.latent_size + index])

    def tilt_logits(self, index: int, logits: Tensor) -> None:
        """Add the terms of token column `index` to its `logits`, shape (logits, rows), in place."""
        column = self.token_columns.get(index)
        if column is not None and column.weights.numel():
            logits += column.response @ (column.weights @ column.compute_sources(self.regressors))

    def record_tokens(self, index: int, tokens: Tensor) -> None:
        """Store the regressors of the `tokens`, shape (rows,), that were sampled for token column `index`."""
        column = self.token_columns.get(index)
        if column is None:
            return
        self.regressors.index_copy_(0, column.regressor_indices, column.regressor_table.index_select(1, tokens))
        if len(column.masked_indices):
            values = self.regressors.index_select(0, column.masked_indices) * column.mask_table.index_select(1, tokens)
            self.regressors.index_copy_(0, column.masked_indices, values)

    def select_rows(self, row_indices: Tensor) -> None:
        """Keep only the rows at `row_indices`."""
        self.regressors = self.regressors.index_select(1, row_indices)

    def _compute_shifts(self, index: int, values: Tensor) -> Tensor:
        """Return the change in the `values` of continuous column `index`, shape (rows,)."""
        column = self.continuous_columns[index]
        return column.weights[0] @ column.compute_sources(self.regressors)

    def _record_value(self, index: int, values: Tensor) -> None:
        column = self.continuous_columns[index]
        self.regressors.index_copy_(0, column.regressor_indices, interpolate_knots(column.regressor_table, values))


class AssociationCorrection(nn.Module):
    """The corrections of all columns. It is empty until calibration, or a state dict, adds some."""

    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.latent_size = latent_size
        self.columns = nn.ModuleDict()
        self.register_load_state_dict_pre_hook(_create_saved_columns)

    def add_column(self, index: int, is_continuous: bool, column: ColumnCorrection) -> None:
        """Add the correction of the continuous or token column `index`."""
        self.columns[f"{_get_key_prefix(is_continuous)}{index}"] = column

    def get_columns(self, is_continuous: bool) -> dict[int, ColumnCorrection]:
        """Return the corrections of the continuous or the token columns, by index.

        Continuous columns are corrected in this order, which is that of their regressors.
        """
        prefix = _get_key_prefix(is_continuous)
        return {
            int(key.removeprefix(prefix)): column
            for key, column in self.columns.items()
            if key.startswith(prefix) and isinstance(column, ColumnCorrection)
        }


def interpolate_knots(table: Tensor, gaussianized_values: Tensor) -> Tensor:
    """Evaluate the functions in `table`, shape (functions, knots), at values of shape (rows,): (functions, rows)."""
    knot_count = len(KNOT_Z_SCORES)
    spacing = float(KNOT_Z_SCORES[1] - KNOT_Z_SCORES[0])
    positions = ((gaussianized_values - float(KNOT_Z_SCORES[0])) / spacing).clamp(0, knot_count - 1)
    lower_knots = positions.long().clamp(max=knot_count - 2)
    return table.index_select(1, lower_knots).lerp(table.index_select(1, lower_knots + 1), positions - lower_knots)


def _get_key_prefix(is_continuous: bool) -> str:
    return "continuous_" if is_continuous else "token_"


def _create_saved_columns(module: AssociationCorrection, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give `module` the columns that `state_dict` has, because the training data determines their shapes."""
    tensors_by_key: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state_dict.items():
        if name.startswith(f"{prefix}columns."):
            key, field_name = name.split(".")[-2:]
            tensors_by_key.setdefault(key, {})[field_name] = tensor.clone()
    module.columns.clear()
    for key in sorted(tensors_by_key, key=lambda key: int(tensors_by_key[key]["regressor_indices"][0])):
        module.columns[key] = ColumnCorrection(**tensors_by_key[key])
