"""One-sided tests of whether an attack succeeds more often on training patients (members) than on controls."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import hypergeom, mannwhitneyu, norm

from scoehr.metrics.utility.classifiers import Z_95, compute_auc

CHANCE_AUC = 0.5


@dataclass(frozen=True)
class AttackResult:
    """An attack's success on members and on controls. The field names are keys in metrics.json."""

    attack: float
    control: float
    low: float
    """The lower bound of the 95% confidence interval of `attack - control`."""
    high: float
    """The upper bound of that interval."""
    p: float
    """The one-sided p-value, under the null hypothesis that the synthetic rows are independent of membership."""
    counts: tuple[float, float] | None = None
    """The numerators of `attack` and `control`, if they are rates."""

    @classmethod
    def from_counts(
        cls, success_count: int, trial_count: int, control_success_count: int, control_trial_count: int
    ) -> Self:
        """Compare two proportions by Fisher's exact test, with the Agresti-Caffo interval.

        Args:
            success_count: The attack's successes.
            trial_count: The attack's trials.
            control_success_count: The control's successes.
            control_trial_count: The control's trials.
        """
        adjusted_trial_counts = np.array([trial_count, control_trial_count]) + 2
        adjusted_rates = (np.array([success_count, control_success_count]) + 1) / adjusted_trial_counts
        margin = Z_95 * np.sqrt((adjusted_rates * (1 - adjusted_rates) / adjusted_trial_counts).sum())
        center = adjusted_rates[0] - adjusted_rates[1]
        p_value = hypergeom.sf(
            success_count - 1, trial_count + control_trial_count, success_count + control_success_count, trial_count
        )
        return cls(
            attack=success_count / trial_count,
            control=control_success_count / control_trial_count,
            low=max(center - margin, -1),
            high=min(center + margin, 1),
            p=float(p_value),
            counts=(success_count, control_success_count),
        )

    @classmethod
    def from_patient_successes(
        cls, member_successes: np.ndarray, control_successes: np.ndarray, trial_count: int
    ) -> Self:
        """Compare two equal-sized groups by a permutation test, in its normal approximation with continuity correction.

        Many synthetic rows can match one patient, so the patient is the unit of analysis. Without a leak, members and
        controls are exchangeable.

        Args:
            member_successes: The successes attributed to each member, shape (patients_per_group,).
            control_successes: The successes attributed to each control, shape (patients_per_group,).
            trial_count: The denominator of both success rates.
        """
        member_total = member_successes.sum()
        control_total = control_successes.sum()
        excess = member_total - control_total
        pooled = np.concatenate([member_successes, control_successes])
        null_std = np.sqrt(len(pooled) * pooled.var(ddof=1))
        p_value = norm.sf((excess - pooled.max()) / null_std) if null_std else 1.0
        # Each group gets one extra success and one extra failure, so that zero successes give a nonzero width.
        variance = sum(
            len(successes) * np.append(successes, [0, 1]).var(ddof=1)
            for successes in (member_successes, control_successes)
        )
        margin = Z_95 * np.sqrt(variance)
        return cls(
            attack=member_total / trial_count,
            control=control_total / trial_count,
            low=max((excess - margin) / trial_count, -1),
            high=min((excess + margin) / trial_count, 1),
            p=float(p_value),
            counts=(member_total, control_total),
        )

    @classmethod
    def from_scores(cls, member_scores: np.ndarray, control_scores: np.ndarray) -> Self:
        """Compare the AUC of `member_scores` against `control_scores` with 0.5, by the Mann-Whitney U test."""
        auc = compute_auc(member_scores, control_scores)
        p_value = mannwhitneyu(member_scores, control_scores, alternative="greater", method="asymptotic").pvalue
        return cls(
            attack=auc["value"],
            control=CHANCE_AUC,
            low=auc["low"] - CHANCE_AUC,
            high=auc["high"] - CHANCE_AUC,
            p=float(np.nan_to_num(p_value, nan=1)),
        )
