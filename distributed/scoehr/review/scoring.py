"""Score the ratings: the paper's three vote aggregations, and the inter-rater agreement."""

from typing import Any

import numpy as np
from scipy.stats import binomtest

from scoehr.common.errors import ScoehrError
from scoehr.metrics.privacy.hypothesis_tests import AttackResult
from scoehr.review.workbooks import ReviewRatings

BOOTSTRAP_RESAMPLE_COUNT = 2_000


def compute_fleiss_kappa(vote_counts: np.ndarray, reviewer_count: int) -> np.ndarray:
    """Compute Fleiss's kappa for binary ratings.

    Args:
        vote_counts: Each case's number of `realistic` votes, shape (..., case_count).
        reviewer_count: The number of reviewers, each of whom rated every case.

    Returns:
        Kappa, shape (...). It is NaN where every rating is the same.
    """
    realistic_rate = vote_counts.mean(axis=-1) / reviewer_count
    expected_disagreement = 2 * realistic_rate * (1 - realistic_rate)
    return 1 - _compute_pairwise_disagreement(vote_counts, reviewer_count) / np.where(
        expected_disagreement > 0, expected_disagreement, np.nan
    )


def _compute_pairwise_disagreement(vote_counts: np.ndarray, reviewer_count: int) -> np.ndarray:
    """Return the fraction of reviewer pairs who rate a case differently, averaged over the last axis."""
    return (2 * vote_counts * (reviewer_count - vote_counts) / (reviewer_count * (reviewer_count - 1))).mean(axis=-1)


def _compare_realism_rates(is_realistic: np.ndarray, is_real: np.ndarray) -> dict[str, Any]:
    """Return each source's proportion rated realistic with its Wilson interval, and synthetic minus real."""
    counts = {
        "synthetic": (int(is_realistic[~is_real].sum()), int((~is_real).sum())),
        "real": (int(is_realistic[is_real].sum()), int(is_real.sum())),
    }
    result: dict[str, Any] = {}
    for source, (realistic_count, case_count) in counts.items():
        low, high = binomtest(realistic_count, case_count).proportion_ci(method="wilson")
        result[source] = {"value": realistic_count / case_count, "low": low, "high": high, "cases": case_count}
    contrast = AttackResult.from_counts(*counts["synthetic"], *counts["real"])
    return result | {
        "difference": {"value": contrast.attack - contrast.control, "low": contrast.low, "high": contrast.high}
    }


def score_ratings(ratings: ReviewRatings) -> dict[str, Any]:
    """Compute the realism rates and the inter-rater agreement of `ratings`.

    Only cases that every reviewer rated are used, because a missing vote would bias the aggregations.

    Raises:
        ScoehrError: If those cases do not include both a real and a synthetic one.
    """
    is_complete = ratings.realism_votes.notna().all(axis=1).to_numpy()
    votes = ratings.realism_votes[is_complete]
    is_real = ratings.real_case_mask[is_complete]
    if is_real.all() or not is_real.any():
        raise ScoehrError("Too few records are rated by every reviewer: both real and synthetic ones are required.")
    vote_counts = votes.sum(axis=1).to_numpy()
    reviewer_count = votes.shape[1]
    aggregations = {
        "all": vote_counts == reviewer_count,
        "majority": 2 * vote_counts > reviewer_count,
        "any": vote_counts > 0,
    }
    return {
        "cases": len(votes),
        "unrated": int((~is_complete).sum()),
        "aggregations": {
            name: _compare_realism_rates(is_realistic, is_real) for name, is_realistic in aggregations.items()
        },
        "reviewers": {
            name: _compare_realism_rates(reviewer_votes.to_numpy(), is_real) for name, reviewer_votes in votes.items()
        },
        "agreement": _compute_interrater_agreement(vote_counts, reviewer_count),
    }


def _compute_interrater_agreement(vote_counts: np.ndarray, reviewer_count: int) -> dict[str, Any]:
    """Return the pairwise agreement, and Fleiss's kappa with its 95% percentile bootstrap interval."""
    if reviewer_count < 2:
        return {"undefined": "there is only one reviewer"}
    kappa = float(compute_fleiss_kappa(vote_counts, reviewer_count))
    if np.isnan(kappa):
        return {"undefined": "every rating is the same"}
    resamples = np.random.default_rng(0).choice(vote_counts, (BOOTSTRAP_RESAMPLE_COUNT, len(vote_counts)))
    bootstrap_kappas = compute_fleiss_kappa(resamples, reviewer_count)
    low, high = np.nanpercentile(bootstrap_kappas, [2.5, 97.5])
    return {
        "pairs": 1 - float(_compute_pairwise_disagreement(vote_counts, reviewer_count)),
        "kappa": {"value": kappa, "low": low, "high": high},
    }
