"""Solve for the weights of each column's terms, while a pool of rows is generated.

The columns are generated in sequence, so a column's weights can be found once the pool has its earlier columns. They
make the column's covariances with its sources equal to the real ones. That is a small system of equations, which is
solved on the column's probabilities, without sampling it.
"""

import torch
from torch import Tensor

from scoehr.config.features import FeatureSpec
from scoehr.models.latent_diffusion.association_correction import (
    AssociationCorrection,
    ColumnCorrection,
    RowCorrector,
    interpolate_knots,
)
from scoehr.models.layers.categorical import MAX_ABSOLUTE_LOGIT
from scoehr.training.calibration.associations.newton import Evaluation, MomentEquations

_DIFFERENCE_STEP = 0.25
"""Half the interval of Gaussianized values over which the slope of a regressor is measured."""


class MatchingCorrector(RowCorrector):
    """A `RowCorrector` that solves for each column's weights before it applies them.

    Args:
        correction: Updated in place.
        equations: The equations of each column that has terms.
        feature_spec: The model's inputs.
        is_numeric: Whether each continuous cell of the pool will have a number, shape (rows, continuous columns).
    """

    def __init__(
        self,
        correction: AssociationCorrection,
        equations: dict[ColumnCorrection, MomentEquations],
        feature_spec: FeatureSpec,
        is_numeric: Tensor,
    ) -> None:
        super().__init__(correction, len(is_numeric), is_numeric.device)
        self.equations = equations
        self.feature_spec = feature_spec
        self.is_numeric = is_numeric
        self.output_regressors = self.regressors.clone() if self.continuous_columns else self.regressors
        """The regressors as an analyst would see them: after quantile calibration, and 0 for a missing number."""
        continuous_count = sum(len(column.regressor_indices) for column in self.continuous_columns.values())
        self._unmasked_regressors = torch.empty_like(self.regressors[: 1 + continuous_count])

    def tilt_logits(self, index: int, logits: Tensor) -> None:
        if self.token_columns.get(index) in self.equations:
            self._match_token_column(index, logits)
        super().tilt_logits(index, logits)

    def record_tokens(self, index: int, tokens: Tensor) -> None:
        super().record_tokens(index, tokens)
        column = self.token_columns.get(index)
        if column is None:
            return
        self.output_regressors[column.regressor_indices] = self.regressors[column.regressor_indices]
        if len(column.masked_indices):  # The sampled tokens replace the predicted mask.
            values = self._unmasked_regressors[column.masked_indices]
            self.output_regressors[column.masked_indices] = values * column.mask_table.index_select(1, tokens)

    def _record_value(self, index: int, values: Tensor) -> None:
        super()._record_value(index, values)
        column = self.continuous_columns[index]
        outputs = interpolate_knots(column.regressor_table, self._compute_normal_scores(index, values))
        self._unmasked_regressors[column.regressor_indices] = outputs
        self.output_regressors[column.regressor_indices] = outputs * self.is_numeric[:, index]

    def _compute_shifts(self, index: int, values: Tensor) -> Tensor:
        self._match_continuous_column(index, values)
        return super()._compute_shifts(index, values)

    def _match_continuous_column(self, index: int, values: Tensor) -> None:
        column = self.continuous_columns[index]
        sources = column.compute_sources(self.output_regressors)
        controls = column.compute_sources(self.regressors)
        # Quantile calibration undoes the intercept, and the part of a shift that is proportional to the value.
        centered_controls = controls - controls.mean(1, keepdim=True)
        centered_sources = sources.clone()
        centered_sources[0] = 0

        def evaluate_weights(weights: Tensor) -> Evaluation:
            shifted_values = values + weights[0] @ centered_controls
            normal_scores = self._compute_normal_scores(index, shifted_values)

            def compute_jacobian() -> Tensor:
                differences = self._evaluate_regressors(index, normal_scores + _DIFFERENCE_STEP)
                differences -= self._evaluate_regressors(index, normal_scores - _DIFFERENCE_STEP)
                deviation, mean = torch.std_mean(shifted_values)
                z_scores = (shifted_values - mean) / deviation
                shifts = centered_controls - (centered_controls * z_scores).mean(1, keepdim=True) * z_scores
                return (centered_sources * differences[0] / (2 * _DIFFERENCE_STEP * deviation)) @ shifts.T / len(values)

            return self._evaluate_regressors(index, normal_scores)[:1], compute_jacobian

        self.equations[column].solve_weights(column.weights, centered_sources, evaluate_weights)
        column.weights[0, 0] = -column.weights[0, 1:] @ controls[1:].mean(1)

    def _compute_normal_scores(self, index: int, values: Tensor) -> Tensor:
        """Return `values` as quantile calibration would map them, by their ranks among the numeric cells."""
        order = values.argsort(stable=True)
        is_numeric = self.is_numeric[:, index][order]
        levels = (is_numeric.cumsum(0) - is_numeric / 2) / is_numeric.sum().clamp(min=1)
        return torch.empty_like(values).index_copy_(0, order, torch.special.ndtri(levels))

    def _evaluate_regressors(self, index: int, normal_scores: Tensor) -> Tensor:
        table = self.continuous_columns[index].regressor_table
        return interpolate_knots(table, normal_scores) * self.is_numeric[:, index]

    def _match_token_column(self, index: int, logits: Tensor) -> None:
        column = self.token_columns[index]
        equations = self.equations[column]
        sources = column.compute_sources(self.output_regressors)
        controls = column.compute_sources(self.regressors)
        regressor_positions, source_positions = equations.term_mask.nonzero().unbind(1)
        odds = logits.clamp(-MAX_ABSOLUTE_LOGIT, MAX_ABSOLUTE_LOGIT).exp_()
        reference = self.feature_spec.reference_tokens[index]
        if reference < column.regressor_table.shape[1]:
            odds = torch.cat([odds[:reference], torch.ones_like(odds[:1]), odds[reference:]])
        # Tokens with equal regressors are merged, which makes a column of a thousand codes cheap.
        table, token_classes = column.regressor_table.unique(dim=1, return_inverse=True)
        class_logits = odds.new_zeros(table.shape[1], odds.shape[1]).index_add_(0, token_classes, odds).log_()

        def evaluate_weights(weights: Tensor) -> Evaluation:
            probabilities = (class_logits + table.T @ (weights @ controls)).softmax(0)
            means = table @ probabilities

            def compute_jacobian() -> Tensor:
                """Approximate the correlations between the column's regressors as being the same in every row."""
                covariances = (table * probabilities.sum(1)) @ table.T - means @ means.T
                scales = covariances.diagonal().clamp(min=1e-6).sqrt()
                correlations = (covariances / scales / scales[:, None]).clamp(-1, 1).fill_diagonal_(1)
                deviations = (table**2 @ probabilities - means**2).clamp_(min=0).sqrt_()[regressor_positions]
                products = (sources[source_positions] * deviations) @ (controls[source_positions] * deviations).T
                return correlations[regressor_positions][:, regressor_positions] * products / means.shape[1]

            return means, compute_jacobian

        equations.solve_weights(column.weights, sources, evaluate_weights)
