"""Select the associations to match: those that are significant, and those of the declared analysis.

Matching a statistic exactly reveals a little about each patient, so the set is sparse. This is a hard threshold,
whereas the network's regularization is a soft one, which shrinks the real associations along with the noise.

Regressors are identified by their row of the regressor matrix, which ascends in the order of generation.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from scoehr.config.regressors import Regressor
from scoehr.models.batch import Batch
from scoehr.models.latent_diffusion.association_correction import CONSTANT_REGRESSOR
from scoehr.training.calibration.associations.real_regressors import RegressorMatrix
from scoehr.training.calibration.associations.survival import SurvivalDesign
from scoehr.training.calibration.context import MIN_SUPPORT_ROW_COUNT
from scoehr.training.calibration.presence import NumericPresence

FALSE_POSITIVES_PER_PATIENT = 0.1
"""The expected number of pairs, per patient, that one test may select by chance."""
MIN_Z_SCORE = math.sqrt(5)
"""Two rare categories that c patients share have a robust z-score below √c, so a pair needs more than five patients."""
MAX_ADJUSTED_SOURCE_COUNT = 48
MAX_CRUDE_SOURCE_COUNT = 12
"""The limits, per regressor, on the partners that are significant given the others, and without adjustment."""
OUTCOME_PREDICTOR_COUNT = 20
"""This many of a declared outcome's strongest predictors are matched, whether or not they are significant."""
MIN_NONLINEAR_Z_SCORE = 3.3
"""The threshold for a square or an interaction, unless it predicts the declared outcome."""
MAX_PREDICTOR_COUNT = 6
MAX_OUTCOME_PREDICTOR_COUNT = 12
"""The number of predictors whose pairs are tested for interactions, for any regressor and for a declared outcome."""
MAX_NONLINEAR_TERM_COUNT = 1
MAX_OUTCOME_NONLINEAR_TERM_COUNT = 4
"""The number of squares, and of interactions, that are matched with the response and with its other predictors."""
MAX_DECLARED_INTERACTION_COUNT = 15
MAX_INTERACTION_TEST_ROW_COUNT = 8192
_MIN_RESIDUAL_VARIANCE = 1e-3
_EPSILON = 1e-6


class Term(NamedTuple):
    """The association of the regressor `target` with the product of two regressors that are generated before it."""

    first_factor: int
    second_factor: int
    """`CONSTANT_REGRESSOR`, unless the term is an interaction."""
    target: int


class AssociationSelector:
    """Tests the associations between regressors.

    Args:
        regressors: Centered, and in the order of generation.
        matrix: Evaluates `regressors`.
        presence: Which token columns mark missing numbers.
        rows: One real row per patient.
    """

    def __init__(
        self, regressors: Sequence[Regressor], matrix: RegressorMatrix, presence: NumericPresence, rows: Batch
    ) -> None:
        self.regressors = dict(enumerate(regressors, 1))
        self.matrix = matrix
        self.row_count = len(rows["tokens"])
        self.survival_design: SurvivalDesign | None = None
        """The Cox model of a declared survival analysis. `select_terms` sets it."""
        self.presence_rules = presence.rules
        self.indicator_columns = {rule.token_column for rule in presence.rules.values() if len(rule.is_numeric) == 2}
        self.column_starts = np.zeros(matrix.regressor_count, int)
        """For each regressor, the index of its column's first regressor."""
        for indices in matrix.indices_by_column.values():
            self.column_starts[indices] = indices[0]
        self.correlations, self.variance_factors = self._compute_correlations(rows)
        test_rows = {key: tensor[:MAX_INTERACTION_TEST_ROW_COUNT] for key, tensor in rows.items()}
        self.test_values = matrix.evaluate_rows(test_rows).cpu().numpy()
        self.linear_indices = np.array([index for index, item in self.regressors.items() if not item.is_quadratic], int)
        self.quadratic_indices = np.setdiff1d(np.array(list(self.regressors), int), self.linear_indices)

    def select_terms(self) -> list[Term]:
        """Return the terms to match, without duplicates."""
        groups = [*self._select_general_groups(), *self._select_analysis_groups()]
        terms = set()
        for group in groups:
            *factors, target = sorted(group)
            if all(self._can_control(factor, target) for factor in factors):
                terms.add(Term(factors[-1], factors[0] if len(factors) > 1 else CONSTANT_REGRESSOR, target))
        return sorted(terms)

    def _select_general_groups(self) -> list[Sequence[int]]:
        """Return the pairs and triples of regressors that are significant, with each regressor as the response."""
        linear = self.linear_indices
        false_positive_rate = min(1, FALSE_POSITIVES_PER_PATIENT * self.row_count / max(1, len(linear) ** 2 / 2))
        min_z_score = max(MIN_Z_SCORE, -ndtri(false_positive_rate / 2))
        partners = defaultdict(set)
        for target in linear.tolist():
            sources = self._select_stepwise(target, linear[linear < self.column_starts[target]], min_z_score)
            for source in sources + self._select_strongest(target, linear, min_z_score, MAX_CRUDE_SOURCE_COUNT):
                partners[source].add(target)
                partners[target].add(source)
        groups: list[Sequence[int]] = []
        min_z_score = max(MIN_NONLINEAR_Z_SCORE, min_z_score)
        for response in linear.tolist():
            groups += [(index, response) for index in partners[response]]
            candidates = np.array(sorted(partners[response]), int)
            predictors = self._select_stepwise(response, candidates, MIN_Z_SCORE)[:MAX_PREDICTOR_COUNT]
            squares = self._select_squares(response, predictors, min_z_score)[:MAX_NONLINEAR_TERM_COUNT]
            interactions = self._test_interactions([response], [*predictors, *squares])
            pairs = [pair for pair, z_score in interactions.items() if z_score >= min_z_score]
            terms = [*((square,) for square in squares), *pairs[:MAX_NONLINEAR_TERM_COUNT]]
            groups += [(*term, index) for term in terms for index in (response, *predictors)]
        return groups

    def _select_squares(self, response: int, predictors: list[int], min_z_score: float) -> list[int]:
        """Return the quadratic regressors that are significant for `response` given `predictors`, strongest first."""
        candidates = self._select_strongest(response, self.quadratic_indices, min_z_score, MAX_PREDICTOR_COUNT)
        if not candidates:
            return []
        z_scores, _ = self._test_added_terms([response], predictors, self.test_values[candidates])
        return [candidates[index] for index in np.argsort(-z_scores, kind="stable") if z_scores[index] >= min_z_score]

    def _can_control(self, source_index: int, target_index: int) -> bool:
        """Return whether a weight on the source can change its association with the target."""
        if source_index >= self.column_starts[target_index]:
            return False
        source = self.regressors[source_index]
        target = self.regressors[target_index]
        if target.is_continuous:  # A shift moves a value only along its first regressor.
            return target_index == self.column_starts[target_index]
        # Numbers tend to be missing together, and a weight cannot tell whether its source will be.
        can_be_missing = source.is_continuous and source.column in self.presence_rules
        return not (can_be_missing and target.column in self.indicator_columns)

    def _compute_correlations(self, rows: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the correlations, and the factor by which the variance of each exceeds that under independence."""
        sums = np.zeros((2, self.matrix.regressor_count, self.matrix.regressor_count))
        for block in self.matrix.iterate_blocks(rows):
            squares = block.square()
            sums[0] += (block @ block.T).cpu().numpy()
            sums[1] += (squares @ squares.T).cpu().numpy()
        moments, squared_moments = sums / self.row_count
        covariances = moments - np.outer(moments[CONSTANT_REGRESSOR], moments[CONSTANT_REGRESSOR])
        deviations = np.sqrt(covariances.diagonal().clip(min=1e-12))
        scales = np.outer(deviations, deviations)
        return covariances / scales, (squared_moments / scales**2).clip(min=1)

    def _get_thresholds(self, target: int, candidates: np.ndarray, min_z_score: float) -> np.ndarray:
        """Return `min_z_score` for each of `candidates`, or more if no patient would have it and `target` by chance.

        Matching such a pair would show that its patients exist, so it needs more than `MIN_SUPPORT_ROW_COUNT`.
        """
        kurtoses = self.variance_factors.diagonal()  # That of a rare category is the inverse of its frequency.
        is_rare = kurtoses[target] * kurtoses[candidates] > self.row_count
        return np.where(is_rare, max(min_z_score, math.sqrt(MIN_SUPPORT_ROW_COUNT)), min_z_score)

    def _select_strongest(self, target: int, candidates: np.ndarray, min_z_score: float, count: int) -> list[int]:
        """Return at most `count` of the `candidates` of other columns, by their crude association with `target`."""
        candidates = candidates[self.column_starts[candidates] != self.column_starts[target]]
        variances = self.variance_factors[target, candidates] / self.row_count
        z_scores = np.abs(self.correlations[target, candidates]) / np.sqrt(variances)
        is_significant = z_scores >= self._get_thresholds(target, candidates, min_z_score)
        order = np.argsort(-z_scores, kind="stable")
        return candidates[order[is_significant[order]][:count]].tolist()

    def _select_stepwise(self, target: int, candidates: np.ndarray, min_z_score: float) -> list[int]:
        """Regress `target` on `candidates` by forward selection, with a partial Cholesky factorization."""
        covariances = self.correlations[target, candidates]
        variances = self.correlations[candidates, candidates]
        target_variance = 1.0
        factors = np.empty((min(MAX_ADJUSTED_SOURCE_COUNT, len(candidates)), len(candidates)))
        thresholds = self._get_thresholds(target, candidates, min_z_score)
        selected: list[int] = []
        while len(selected) < len(factors) and target_variance > _MIN_RESIDUAL_VARIANCE:
            gains = covariances**2 / np.where(variances > _MIN_RESIDUAL_VARIANCE, variances, np.inf)
            squared_z_scores = self.row_count * gains / target_variance / self.variance_factors[target, candidates]
            gains[squared_z_scores < thresholds**2] = 0
            best = gains.argmax()
            if not gains[best]:
                break
            earlier_factors = factors[: len(selected)]
            factor = self.correlations[candidates[best], candidates] - earlier_factors[:, best] @ earlier_factors
            factor /= np.sqrt(variances[best])
            factors[len(selected)] = factor
            covariances = covariances - factor * covariances[best] / np.sqrt(variances[best])
            variances = variances - factor**2
            target_variance -= gains[best]
            selected.append(int(candidates[best]))
        return selected

    def _select_analysis_groups(self) -> list[Sequence[int]]:
        """Return the pairs and triples of regressors on which an analysis of the declared outcome depends."""
        declared = [index for index, regressor in self.regressors.items() if regressor.role]
        linear = [index for index in declared if not self.regressors[index].is_quadratic]
        outcomes = [index for index in linear if self.regressors[index].role != "covariate"]
        if not outcomes:
            return []
        candidates = np.flatnonzero(~np.isin(self.column_starts, self.column_starts[[CONSTANT_REGRESSOR, *outcomes]]))
        significant = [
            predictor for outcome in outcomes for predictor in self._select_stepwise(outcome, candidates, MIN_Z_SCORE)
        ]
        strongest = [
            predictor
            for outcome in outcomes
            for predictor in self._select_strongest(outcome, candidates, 0, OUTCOME_PREDICTOR_COUNT)
        ]
        covariates = [index for index in linear if index not in outcomes]
        predictors = list(dict.fromkeys([*covariates, *significant]))[
            : MAX_OUTCOME_PREDICTOR_COUNT + MAX_OUTCOME_NONLINEAR_TERM_COUNT
        ]
        pairs = [
            pair
            for pair, z_score in self._test_interactions(outcomes, predictors).items()
            if z_score >= MIN_Z_SCORE or set(pair) <= set(covariates)
        ][:MAX_DECLARED_INTERACTION_COUNT]
        squares = [(index,) for index in dict.fromkeys(significant) if self.regressors[index].is_quadratic]
        terms = [*squares[:MAX_OUTCOME_NONLINEAR_TERM_COUNT], *pairs[:MAX_OUTCOME_NONLINEAR_TERM_COUNT]]
        roles = {self.regressors[outcome].role: outcome for outcome in outcomes}
        if len(outcomes) == len(roles) == 2 and predictors:
            # Interactions are omitted. They are matched only in part, which the factor must not make up for.
            design_terms: list[tuple[int, ...]] = [(predictor,) for predictor in predictors]
            self.survival_design = SurvivalDesign(roles["time"], roles["outcome"], design_terms)
        return [
            *itertools.combinations(linear, 2),
            *itertools.product([*declared, *significant, *strongest], outcomes),
            *((*pair, outcome) for pair in pairs for outcome in outcomes),
            *((*term, predictor) for term in terms for predictor in predictors),
        ]

    def _test_interactions(self, responses: list[int], predictors: list[int]) -> dict[tuple[int, int], float]:
        """Return the z-score of each product of two linear `predictors` that enough patients inform, largest first."""
        linear = [index for index in predictors if not self.regressors[index].is_quadratic]
        pairs = [
            (first, second)
            for first, second in itertools.combinations(linear[:MAX_OUTCOME_PREDICTOR_COUNT], 2)
            if self.column_starts[first] != self.column_starts[second]
        ]
        if not pairs:
            return {}
        products = self.test_values[np.array(pairs)].prod(1)
        z_scores, patient_counts = self._test_added_terms(responses, predictors, products)
        order = np.argsort(-z_scores, kind="stable")
        return {pairs[index]: z_scores[index] for index in order if patient_counts[index] >= MIN_SUPPORT_ROW_COUNT}

    def _test_added_terms(
        self, responses: list[int], predictors: list[int], terms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Test each of `terms`, shape (terms, rows), as an addition to the regressions of `responses` on `predictors`.

        Returns:
            Each term's largest robust z-score, and Kish's effective number of the patients who determine it.
        """
        design_matrix = self.test_values[[CONSTANT_REGRESSOR, *predictors]]
        values = np.vstack([terms, self.test_values[responses]])
        coefficients = (values @ design_matrix.T) @ np.linalg.pinv(design_matrix @ design_matrix.T, 1e-6, True)
        term_residuals, response_residuals = np.vsplit(values - coefficients @ design_matrix, [len(terms)])
        leverages = term_residuals**2
        variances = leverages @ (response_residuals**2).T + _EPSILON
        z_scores = np.abs(term_residuals @ response_residuals.T) / np.sqrt(variances)
        return z_scores.max(1), leverages.sum(1) ** 2 / ((leverages**2).sum(1) + _EPSILON)
