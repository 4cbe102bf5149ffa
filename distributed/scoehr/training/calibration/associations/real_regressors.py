"""The regressors of the real rows, and their moments."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scoehr.config.features import FeatureSpec
from scoehr.config.regressors import Regressor
from scoehr.models.batch import Batch
from scoehr.models.latent_diffusion.association_correction import interpolate_knots
from scoehr.models.layers.categorical import gaussianize_quantiles
from scoehr.training.batch_source import BLOCK_ROW_COUNT
from scoehr.training.calibration.context import MIN_SUPPORT_ROW_COUNT
from scoehr.training.calibration.presence import NumericPresence

_U_SHAPE_Z_SCORE = 3


class RegressorMatrix:
    """Evaluates regressors on encoded rows. Row 0 of the result is the constant 1, and row i + 1 is regressor i."""

    def __init__(self, regressors: Sequence[Regressor], device: torch.device) -> None:
        self.regressor_count = 1 + len(regressors)
        self.indices_by_column: dict[tuple[bool, int], list[int]] = {}
        """The matrix rows of each column's regressors. A key is `is_continuous` and the column's index."""
        for index, regressor in enumerate(regressors, 1):
            self.indices_by_column.setdefault((regressor.is_continuous, regressor.column), []).append(index)
        self.tables = {
            key: torch.tensor(np.array([regressors[index - 1].values for index in indices], np.float32), device=device)
            for key, indices in self.indices_by_column.items()
        }

    def evaluate_rows(self, rows: Batch) -> Tensor:
        """Return the regressors of `rows`, shape (regressors, rows). Those of an unknown value are 0."""
        tokens = rows["tokens"].T.contiguous().long()
        values = gaussianize_quantiles(rows["quantiles"], 0.5).T
        is_numeric = rows["quantiles"].diff()[..., 0] < 1
        matrix = values.new_ones(self.regressor_count, tokens.shape[1])
        for (is_continuous, column), indices in self.indices_by_column.items():
            table = self.tables[is_continuous, column]
            if not is_continuous:
                matrix[indices] = F.pad(table, (0, 1))[:, tokens[column]]
                continue
            matrix[indices] = interpolate_knots(table, values[column])
            matrix[indices] *= is_numeric[:, column]
        return matrix

    def iterate_blocks(self, rows: Batch) -> Iterator[Tensor]:
        """Yield the result of `evaluate_rows` for consecutive blocks of `rows`."""
        for start in range(0, len(rows["tokens"]), BLOCK_ROW_COUNT):
            yield self.evaluate_rows({key: tensor[start : start + BLOCK_ROW_COUNT] for key, tensor in rows.items()})


def prepare_regressors(
    regressors: Sequence[Regressor], feature_spec: FeatureSpec, presence: NumericPresence, rows: Batch
) -> list[Regressor]:
    """Return the regressors that enough patients inform, centered and in the order in which they are generated.

    Args:
        regressors: The candidates.
        feature_spec: The model's inputs.
        presence: A column is omitted if this cannot tell which of its generated cells will be used.
        rows: One real row per patient.
    """
    tokens = rows["tokens"].cpu().numpy()
    supported_regressors = []
    for regressor in regressors:
        if regressor.is_continuous and regressor.column in presence.unexplained_columns:
            continue
        if not regressor.is_continuous:
            counts = np.bincount(tokens[:, regressor.column].astype(int) + 1, minlength=len(regressor.values) + 1)[1:]
            _, value_indices = np.unique(regressor.values, return_inverse=True)
            if counts.sum() - np.bincount(value_indices, counts).max() < MIN_SUPPORT_ROW_COUNT:
                continue
            frequencies = feature_spec.token_frequencies[regressor.column]
            regressor = replace(regressor, values=regressor.values - regressor.values @ frequencies)
        supported_regressors.append(regressor)

    columns = [column for block in feature_spec.column_blocks for column in block]
    token_positions = {column: position for position, column in enumerate(columns)}

    supported_regressors = _transform_time_to_hazard(supported_regressors, rows)
    continuous_regressors = [regressor for regressor in supported_regressors if regressor.is_continuous]
    token_regressors = [regressor for regressor in supported_regressors if not regressor.is_continuous]
    token_regressors.sort(key=lambda regressor: token_positions[regressor.column])
    return _sort_continuous_regressors(continuous_regressors, rows) + token_regressors


def _sort_continuous_regressors(regressors: list[Regressor], rows: Batch) -> list[Regressor]:
    """Move the declared outcomes to the end, after the columns that are U-shaped functions of others.

    A shift can make a column depend on the square of an earlier column, but not on that of a later one.
    """
    if not regressors:
        return []
    values = RegressorMatrix(regressors, rows["tokens"].device).evaluate_rows(rows)[1:]
    moments = (values @ values.T / values.shape[1]).abs().cpu().numpy()
    # A quadratic regressor directly follows its linear one.
    squares = np.flatnonzero([regressor.is_quadratic for regressor in regressors])
    is_u_shaped = moments[:, squares] > np.maximum(moments[:, squares - 1], _U_SHAPE_Z_SCORE / np.sqrt(values.shape[1]))
    strengths = (moments[:, squares] * is_u_shaped).max(1, initial=0)
    first_regressors = {regressor.column: regressor for regressor in reversed(regressors)}
    sort_keys = {
        regressor.column: (regressor.role in ("outcome", "time"), strength, regressor.column)
        for regressor, strength in zip(regressors, strengths, strict=True)
        if regressor is first_regressors[regressor.column]
    }
    return sorted(regressors, key=lambda regressor: sort_keys[regressor.column])


def _transform_time_to_hazard(regressors: list[Regressor], rows: Batch) -> list[Regressor]:
    """Replace the follow-up time by the Nelson-Aalen cumulative hazard at that time.

    A Cox model's score equations involve a covariate's products with the event indicator and with that hazard, and not
    with the time itself. The hazard is interpolated between every `MIN_SUPPORT_ROW_COUNT`-th event.
    """
    times = [regressor for regressor in regressors if regressor.role == "time" and not regressor.is_quadratic]
    events = [regressor for regressor in regressors if regressor.role == "outcome" and not regressor.is_continuous]
    if len(times) != 1 or not events:
        return regressors
    [time] = times
    matrix = RegressorMatrix([time, events[0]], rows["tokens"].device)
    _, time_values, event_values = matrix.evaluate_rows(rows).double().cpu().numpy()
    event_times = np.sort(time_values[event_values > 0])
    at_risk_counts = len(time_values) - np.searchsorted(np.sort(time_values), event_times)
    knots = slice(MIN_SUPPORT_ROW_COUNT - 1, None, MIN_SUPPORT_ROW_COUNT)
    knot_times = np.append(time.values.min(), event_times[knots])
    knot_hazards = np.append(0, np.cumsum(1 / at_risk_counts)[knots])
    real_hazards = np.interp(time_values, knot_times, knot_hazards)
    if not np.ptp(real_hazards):
        return regressors
    values = (np.interp(time.values, knot_times, knot_hazards) - real_hazards.mean()) / real_hazards.std()
    return [replace(time, values=values), *(regressor for regressor in regressors if regressor.role != "time")]
