"""Test whether a grouping of rows is a grouping by patient, using Cohen's kappa.

If it is, other columns such as sex and birth date are constant within each group.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import rel_entr

from scoehr.common.parsed_column import is_string_dtype
from scoehr.schema.column_types import OrderedType
from scoehr.schema_inference.record_linkage.factorized_columns import MISSING_CODE, FactorizedColumn

MAX_PAIRS = 3_000
MIN_PAIRS = 8
STABLE_KAPPA = 0.9
"""The minimum within-group Cohen's kappa of a stable column."""
CONTRADICTION_KAPPA = 0.5
"""A demographic attribute with a lower kappa is evidence that the groups are not patients."""
MAX_BASELINE_KAPPA = 0.7
"""A column with a higher kappa in a baseline grouping is not evidence for the tested grouping."""
MIN_LOG_LIKELIHOOD_RATIO = 9.0
"""The threshold against chance agreement, in nats. The log of the column count is added as a Bonferroni correction."""
_TARGET_PAIR_COUNT = 200
"""With few groups, each contributes more than two pairs, to reach about this total."""

_SEX_NAME_PATTERN = re.compile(r"(^|_)(sex|gender|sexe|sexo|sesso|geschlecht|geslacht|male|female)(_|$)")
_SEX_LABELS = ({"f", "m"}, {"female", "male"}, {"man", "woman"}, *({"m", letter} for letter in "whkvz"))
_SLOWLY_VARYING_NAME_PATTERN = re.compile(r"(^|_)(age|âge|alter|edad|dob|yob|born|birth_?(date|year|day)?|height)(_|$)")
_INFANT_AGE_NAME_PATTERN = re.compile(r"gestation|(^|_)(days|weeks|months)(_|$)")


@dataclass(frozen=True)
class AgreementResult:
    """The within-group agreement of the other columns under one grouping."""

    stable_columns: list[str]
    """The columns that are constant within groups, with significantly more than chance agreement."""
    is_confirmed: bool
    """Whether one of sex, age and birth date is consistent within groups, and none of them is inconsistent."""
    is_contradicted: bool
    """Whether one of sex, age and birth date varies within groups as between patients, and none of them is constant."""

    @property
    def is_person_level(self) -> bool:
        """Whether the evidence supports one patient per group."""
        return not self.is_contradicted and (self.is_confirmed or bool(self.stable_columns))


def sample_pairs(group_ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample at most `MAX_PAIRS` pairs of rows in the same group. Unless groups are few, each yields at most two.

    Args:
        group_ids: Each row's group, or `MISSING_CODE`, shape (row_count,).
        rng: The random number generator.

    Returns:
        The row indices of the first and second row of each pair, each of shape (pair_count,).
    """
    row_indices: np.ndarray = np.flatnonzero(group_ids != MISSING_CODE)
    is_repeated: np.ndarray = np.bincount(group_ids[row_indices]) > 1
    is_selected_group: np.ndarray = is_repeated & (rng.random(len(is_repeated)) * is_repeated.sum() < MAX_PAIRS)
    is_selected_row: np.ndarray = is_selected_group[group_ids[row_indices]]
    row_indices = rng.permutation(row_indices[is_selected_row])
    row_indices = row_indices[np.argsort(group_ids[row_indices], kind="stable")]
    _, group_starts, group_sizes = np.unique(group_ids[row_indices], return_index=True, return_counts=True)
    pairs_per_group = max(2, _TARGET_PAIR_COUNT // max(len(group_starts), 1))
    ranks = np.arange(len(row_indices)) - np.repeat(group_starts, group_sizes)
    second_indices = np.flatnonzero((ranks > 0) & (ranks <= pairs_per_group))
    second_indices = rng.permutation(second_indices)[:MAX_PAIRS]
    return row_indices[second_indices - 1], row_indices[second_indices]


def compute_kappa(codes: np.ndarray, pairs: tuple[np.ndarray, np.ndarray]) -> tuple[float, float]:
    """Compute Cohen's kappa of one column over row pairs, ignoring pairs with a missing value.

    Args:
        codes: Each row's value index, or `MISSING_CODE`, shape (row_count,).
        pairs: Two arrays of row indices, each of shape (pair_count,).

    Returns:
        Kappa, or NaN if it is undefined, and the log-likelihood ratio against chance agreement.
    """
    first_codes = codes[pairs[0]]
    second_codes = codes[pairs[1]]
    is_complete = (first_codes != MISSING_CODE) & (second_codes != MISSING_CODE)
    pair_count = np.count_nonzero(is_complete)
    if pair_count < MIN_PAIRS:
        return np.nan, 0.0
    first_codes = first_codes[is_complete]
    second_codes = second_codes[is_complete]
    expected_rate = float(np.sum((np.bincount(second_codes) / pair_count) ** 2))
    if expected_rate > 0.999:
        return np.nan, 0.0
    observed_rate = np.count_nonzero(first_codes == second_codes) / pair_count
    kl_divergence = rel_entr(observed_rate, expected_rate) + rel_entr(1 - observed_rate, 1 - expected_rate)
    return (observed_rate - expected_rate) / (1 - expected_rate), float(pair_count * kl_divergence)


class AgreementTest:
    """Measures the within-group agreement of a table's `columns` under candidate groupings of its rows."""

    def __init__(self, columns: Mapping[str, FactorizedColumn]) -> None:
        self.columns = columns
        self.sex_columns = [column for column in columns.values() if _is_sex_column(column)]
        self.slowly_varying_attributes = {
            name: column.get_numeric_values_by_row()
            for name, column in columns.items()
            if isinstance(column.column_type, OrderedType)
            and _SLOWLY_VARYING_NAME_PATTERN.search(column.normalized_name)
            and not _INFANT_AGE_NAME_PATTERN.search(column.normalized_name)
        }
        self.min_log_likelihood_ratio = MIN_LOG_LIKELIHOOD_RATIO + np.log(len(columns))

    def measure_grouping(
        self, group_ids: np.ndarray, excluded_columns: Collection[str], baselines: Sequence[np.ndarray] = ()
    ) -> AgreementResult:
        """Measure the within-group agreement of the table's columns.

        Args:
            group_ids: Each row's group, or `MISSING_CODE`, shape (row_count,).
            excluded_columns: The columns to ignore, such as those that define the grouping.
            baselines: Coarser groupings, each of shape (row_count,). A column that is also stable within one of them
                is not evidence for `group_ids`.
        """
        rng = np.random.default_rng(0)
        pairs = sample_pairs(group_ids, rng)
        pair_count = len(pairs[0])
        if pair_count < MIN_PAIRS:
            return AgreementResult([], is_confirmed=False, is_contradicted=False)
        kappas = self._compute_demographic_kappas(pairs, excluded_columns)
        has_varying_attribute = any(kappa < CONTRADICTION_KAPPA for kappa in kappas)
        has_constant_attribute = any(kappa >= STABLE_KAPPA for kappa in kappas)
        stable_columns = [
            name
            for name, column in self.columns.items()
            if name not in excluded_columns and self._is_stable(column.codes, pairs)
        ]
        for baseline in baselines:
            baseline_pairs = sample_pairs(baseline, rng)
            # The negated comparison keeps a column whose kappa is NaN.
            stable_columns = [
                name
                for name in stable_columns
                if not compute_kappa(self.columns[name].codes, baseline_pairs)[0] > MAX_BASELINE_KAPPA
            ]
        return AgreementResult(
            stable_columns,
            is_confirmed=pair_count >= 3 * MIN_PAIRS and has_constant_attribute and not has_varying_attribute,
            is_contradicted=has_varying_attribute and not has_constant_attribute,
        )

    def _is_stable(self, codes: np.ndarray, pairs: tuple[np.ndarray, np.ndarray]) -> bool:
        kappa, log_likelihood_ratio = compute_kappa(codes, pairs)
        return bool(kappa >= STABLE_KAPPA and log_likelihood_ratio >= self.min_log_likelihood_ratio)

    def _compute_demographic_kappas(
        self, pairs: tuple[np.ndarray, np.ndarray], excluded_columns: Collection[str]
    ) -> list[float]:
        """Return the kappas of the sex columns and of slowly varying attributes such as age.

        For a numeric attribute, kappa compares the median squared differences within and between groups.
        """
        kappas = [
            compute_kappa(column.codes, pairs)[0] for column in self.sex_columns if column.name not in excluded_columns
        ]
        for name, numbers in self.slowly_varying_attributes.items():
            earlier_values = numbers[np.minimum(*pairs)]
            later_values = numbers[np.maximum(*pairs)]
            is_complete = ~np.isnan(earlier_values - later_values)
            if name in excluded_columns or is_complete.sum() < MIN_PAIRS:
                continue
            earlier_values = earlier_values[is_complete]
            later_values = later_values[is_complete]
            within_dispersion = np.median((earlier_values - later_values) ** 2)
            between_dispersion = np.median((earlier_values - np.roll(later_values, 1)) ** 2)
            kappa = 1 - within_dispersion / between_dispersion if between_dispersion else np.nan
            # Over a long follow-up, age varies as much within a patient as between patients, but never decreases.
            if kappa >= CONTRADICTION_KAPPA or np.mean(later_values < earlier_values) > 0.05:
                kappas.append(kappa)
        return kappas


def _is_sex_column(column: FactorizedColumn) -> bool:
    if not 2 <= len(column.distinct_values) <= 5:
        return False
    if _SEX_NAME_PATTERN.search(column.normalized_name):
        return True
    if not is_string_dtype(column.distinct_values.type):
        return False
    labels = {label.strip().lower() for label in column.distinct_values.cast(pa.string()).to_pylist()}
    return labels in _SEX_LABELS
