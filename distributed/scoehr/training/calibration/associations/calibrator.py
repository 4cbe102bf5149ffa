"""The calibration step that matches the selected associations."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scoehr.config.features import FeatureSpec
from scoehr.config.regressors import Regressor
from scoehr.models.batch import HistoryBatch
from scoehr.models.latent_diffusion.association_correction import CONSTANT_REGRESSOR, ColumnCorrection
from scoehr.models.noise import NoiseSource
from scoehr.training.calibration.associations.matching import MatchingCorrector
from scoehr.training.calibration.associations.newton import MomentEquations
from scoehr.training.calibration.associations.real_regressors import RegressorMatrix, prepare_regressors
from scoehr.training.calibration.associations.selection import AssociationSelector, Term
from scoehr.training.calibration.associations.survival import RiskScore, SurvivalDesign
from scoehr.training.calibration.context import CalibrationContext
from scoehr.training.calibration.presence import NumericPresence

MAX_POOL_ROW_COUNT = 16_384
GENERATED_ROWS_PER_REAL_ROW = 16
MAX_SMALL_TABLE_POOL_COUNT = 3
"""The pools' sampling error adds to that of the real rows, so they have many times as many rows. Above this many
pools, they have only as many."""
MIN_DAMPING = 0.015
"""See `MomentEquations.damping`. A pair of rare categories has more, which bounds its weight if it never occurs."""
SHIFT_DAMPING_FACTOR = 4.0
"""A continuous column has more damping, because a shift also blurs its nonlinear relationships."""
_COVARIANCE_JITTER = 1e-6


class AssociationSample(NamedTuple):
    """A pool of generated states, whose tokens are sampled while the weights are solved for."""

    states: Tensor
    noise: NoiseSource
    history: HistoryBatch | None
    iteration: int


def generate_association_samples(context: CalibrationContext) -> Iterator[AssociationSample]:
    """Yield independent pools, with at least as many rows in total as the real rows that they are matched to."""
    if not context.regressors:
        return
    model = context.model
    row_count = context.matched_row_count
    pool_row_count = min(MAX_POOL_ROW_COUNT, GENERATED_ROWS_PER_REAL_ROW * row_count)
    total_row_count = max(row_count, MAX_SMALL_TABLE_POOL_COUNT * MAX_POOL_ROW_COUNT)
    for iteration in range(round(min(total_row_count, GENERATED_ROWS_PER_REAL_ROW * row_count) / pool_row_count)):
        noise = context.create_noise(pool_row_count)
        history = context.sample_histories(context.real_rows, noise)
        states = model.diffusion.sample_states(noise, model.config.sampler, None, history)
        yield AssociationSample(states, noise, history, iteration)


class AssociationCalibrator:
    """Selects the terms of the model's `AssociationCorrection`, and averages their weights over the pools."""

    def __init__(self, context: CalibrationContext) -> None:
        self.model = context.model
        feature_spec = self.model.feature_spec
        self.presence = NumericPresence.from_rows(context.real_rows, feature_spec)
        patient_rows = context.get_patient_rows()
        regressors = prepare_regressors(context.regressors, feature_spec, self.presence, patient_rows)
        matrix = RegressorMatrix(regressors, context.device)
        selector = AssociationSelector(regressors, matrix, self.presence, patient_rows)
        terms = selector.select_terms()
        new_indices = _renumber_used_regressors(regressors, terms, self.presence)
        self.regressors = [regressors[index - 1] for index in new_indices if index != CONSTANT_REGRESSOR]
        terms = [Term(*(new_indices[index] for index in term)) for term in terms]
        matrix = RegressorMatrix(self.regressors, context.device)
        self.equations = _build_moment_equations(self._add_columns(matrix, terms), matrix, context)
        self.risk_score = None
        if selector.survival_design and (design := selector.survival_design.renumber_regressors(new_indices)):
            self.risk_score = RiskScore.from_real_rows(design, next(matrix.iterate_blocks(patient_rows)))

    def update_model(self, sample: AssociationSample) -> None:
        """Solve for the weights on the pool `sample`, and update their running mean."""
        if not self.equations:
            return
        previous_weights = {column: column.weights.clone() for column in self.equations}
        is_numeric = self._predict_numeric_cells(sample)
        if sample.iteration == 0:
            self._fit_shift_responses(sample.states)
            if self.risk_score:
                self.risk_score.calibrate_strength(
                    partial(self._solve_pool, sample, is_numeric),
                    partial(self._scale_survival_moments, self.risk_score.design),
                )
        self._solve_pool(sample, is_numeric)
        for column, weights in previous_weights.items():
            column.weights.lerp_(weights, sample.iteration / (sample.iteration + 1))

    def _add_columns(self, matrix: RegressorMatrix, terms: list[Term]) -> dict[ColumnCorrection, Tensor]:
        """Add a correction with zero weights for each column, and return the term mask of those that have terms."""
        terms_by_target = defaultdict(list)
        for term in terms:
            terms_by_target[term.target].append(term)
        term_masks = {}
        for (is_continuous, index), indices in matrix.indices_by_column.items():
            column_terms = [term for target in indices for term in terms_by_target[target]]
            source_indices, term_mask = _arrange_terms(column_terms, indices[:1] if is_continuous else indices)
            table = matrix.tables[is_continuous, index]
            if is_continuous:
                response = table.new_zeros(self.model.diffusion.state_size, 1)
            else:
                response = _compute_logit_response(table, self.model.feature_spec, index)
            masks = {
                regressor_index: rule.is_numeric
                for marked_column, rule in self.presence.rules.items()
                if not is_continuous and rule.token_column == index
                for regressor_index in matrix.indices_by_column.get((True, marked_column), ())
            }
            column = ColumnCorrection(
                regressor_indices=torch.tensor(indices),
                regressor_table=table,
                source_indices=source_indices,
                weights=torch.zeros(term_mask.shape),
                response=response,
                masked_indices=torch.tensor(list(masks), dtype=torch.long),
                mask_table=torch.tensor(np.array(list(masks.values()), np.float32)),
            ).to(table.device)
            self.model.association_correction.add_column(index, is_continuous, column)
            if column_terms:
                term_masks[column] = term_mask.to(table.device)
        return term_masks

    def _solve_pool(self, sample: AssociationSample, is_numeric: Tensor) -> Tensor:
        """Solve for the weights while decoding `sample`, and return the regressor matrix of its rows."""
        model = self.model
        states = sample.states.clone()
        corrector = MatchingCorrector(model.association_correction, self.equations, model.feature_spec, is_numeric)
        corrector.shift_states(states)
        model.decode_states(states, copy.deepcopy(sample.noise), None, sample.history, corrector=corrector)
        return corrector.output_regressors

    def _scale_survival_moments(self, design: SurvivalDesign, factor: float) -> None:
        """Multiply by `factor` the real moments of the terms between a predictor and either the event or the time."""
        for column, equations in self.equations.items():
            outcomes = column.regressor_indices.new_tensor([design.time, design.event])
            is_outcome = torch.isin(column.regressor_indices[: len(column.weights), None], outcomes)
            outcome_counts = is_outcome + torch.isin(column.source_indices, outcomes).sum(0)
            has_predictor = column.source_indices[0] != CONSTANT_REGRESSOR
            equations.slopes[(outcome_counts == 1) & has_predictor] *= factor

    def _fit_shift_responses(self, states: Tensor) -> None:
        """Set the response of each continuous column to its column of the Cholesky factor of `states`' covariance.

        A shift distorts a column in proportion to its precision given the other columns, and so does its damping.
        """
        latent_size = self.model.latent_size
        columns = self.model.association_correction.get_columns(is_continuous=True)
        if not columns:
            return
        corrected_indices = [latent_size + index for index in columns]
        order = corrected_indices + [index for index in range(states.shape[1]) if index not in corrected_indices]
        covariances = states[:, order].T.double().cov().view(len(order), len(order))
        covariances.diagonal().add_(_COVARIANCE_JITTER)
        factor = torch.linalg.cholesky(covariances)
        precisions = factor.cholesky_inverse().diagonal()
        for position, column in enumerate(columns.values()):
            if column in self.equations:
                self.equations[column].damping *= SHIFT_DAMPING_FACTOR * float(precisions[position])
            column.response[order, 0] = (factor[:, position] / factor[position, position]).float()

    def _predict_numeric_cells(self, sample: AssociationSample) -> Tensor:
        """Return whether each continuous cell has a number, shape (rows, columns), under the current weights.

        The tokens that decide this are sampled after the values, so the pool is decoded once in advance, with the
        same noise.
        """
        model = self.model
        tokens = sample.states.new_empty(len(sample.states), 0)
        if self.presence.rules:
            tokens = model.decode_states(sample.states, copy.deepcopy(sample.noise), None, sample.history)
        return self.presence.find_numeric_cells(tokens)


def _renumber_used_regressors(
    regressors: Sequence[Regressor], terms: list[Term], presence: NumericPresence
) -> dict[int, int]:
    """Return a new row of the regressor matrix for each of `regressors` that `terms` need.

    A target column keeps all its regressors, whose intercepts preserve its marginal distribution. So does a column that
    marks missing numbers.
    """
    keys = [(regressor.is_continuous, regressor.column) for regressor in regressors]
    whole_columns = {keys[term.target - 1] for term in terms}
    whole_columns |= {(False, rule.token_column) for rule in presence.rules.values()}
    used_indices = {index for term in terms for index in term}
    retained = [index for index, key in enumerate(keys, 1) if index in used_indices or key in whole_columns]
    return {index: new_index for new_index, index in enumerate([CONSTANT_REGRESSOR, *retained])}


def _compute_logit_response(table: Tensor, feature_spec: FeatureSpec, column: int) -> Tensor:
    """Return the regressors in `table` relative to the reference token's, shape (logits, regressors)."""
    reference = feature_spec.reference_tokens[column]
    other_values = torch.cat([table[:, :reference], table[:, reference + 1 :]], 1)
    return (other_values - table[:, reference : reference + 1].sum(1, keepdim=True)).T.contiguous()


def _arrange_terms(terms: list[Term], targets: list[int]) -> tuple[Tensor, Tensor]:
    """Return a column's `source_indices`, and the mask of its weights that are terms or intercepts of `targets`."""
    intercept = (CONSTANT_REGRESSOR, CONSTANT_REGRESSOR)
    sources = sorted({intercept, *(term[:2] for term in terms)}) if terms else []
    source_positions = {source: position for position, source in enumerate(sources)}
    term_mask = np.zeros((len(targets), len(sources)), bool)
    term_mask[:, :1] = True
    for term in terms:
        term_mask[targets.index(term.target), source_positions[term[:2]]] = True
    factor_count = 2 if any(term.second_factor != CONSTANT_REGRESSOR for term in terms) else 1
    source_indices = torch.tensor(sources, dtype=torch.long).view(-1, 2).T[:factor_count].contiguous()
    return source_indices, torch.from_numpy(term_mask)


def _build_moment_equations(
    term_masks: dict[ColumnCorrection, Tensor], matrix: RegressorMatrix, context: CalibrationContext
) -> dict[ColumnCorrection, MomentEquations]:
    """Compute the real moments of each column's regressors and sources."""
    product_sums = {column: torch.zeros_like(column.weights) for column in term_masks}
    source_sums = {column: torch.zeros_like(column.weights[0]) for column in term_masks}
    regressor_sums = torch.zeros(matrix.regressor_count, device=context.device)
    for rows in context.iterate_matched_rows():
        for block in matrix.iterate_blocks(rows):
            regressor_sums += block.square().sum(1)
            for column in term_masks:
                sources = column.compute_sources(block)
                product_sums[column] += block[column.regressor_indices[: len(column.weights)]] @ sources.T
                source_sums[column] += sources.square().sum(1)
    row_count = context.matched_row_count
    equations = {}
    for column, term_mask in term_masks.items():
        mean_squares = regressor_sums[column.regressor_indices[: len(term_mask)], None] / row_count
        source_mean_squares = (source_sums[column] / row_count).clamp(min=1e-9)
        variances = (mean_squares * source_mean_squares).clamp(min=1e-12)
        slopes = product_sums[column] / row_count / source_mean_squares
        damping = MIN_DAMPING + 1 / (row_count * variances)
        equations[column] = MomentEquations(term_mask, slopes, variances.sqrt(), damping, row_count)
    return equations
