"""Inference about the population from analyses of one or more synthetic datasets."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from scoehr.common.errors import ScoehrError

type DatasetValues = pd.DataFrame | np.ndarray | Sequence[float | Sequence[float] | Mapping[str, float] | pd.Series]


def combine_estimates(
    estimates: DatasetValues,
    standard_errors: DatasetValues,
    *,
    real_rows: int,
    synthetic_rows: int,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Combine the results of one analysis, run on each of M synthetic datasets, into intervals for the population.

    The estimate is the mean over the datasets. Its variance is `u * (synthetic_rows / real_rows + 1 / M)`, where `u`
    is the mean squared standard error. The first term is the sampling variance of the real table, which no amount of
    synthetic data removes, and the second is that of the synthesis. This is the rule of Raab, Nowok and Dibben for
    datasets drawn from one fitted model, and it holds for M = 1 too.

    Args:
        estimates: One entry per dataset: a number, or a value per term, such as the `params` of a statsmodels fit.
            Pass ratios as their logarithms.
        standard_errors: The matching standard errors, such as `bse`.
        real_rows: The number of patients on which the model was trained. `scoehr run` holds some out.
        synthetic_rows: The number of patients in each synthetic dataset.
        confidence: The coverage of the intervals.

    Returns:
        A row per term, with the columns `estimate`, `standard_error`, `lower`, `upper` and `p_value`.
    """
    if min(real_rows, synthetic_rows) < 1:
        raise ScoehrError(f"real_rows={real_rows} and synthetic_rows={synthetic_rows} must both be 1 or more.")
    if not 0 < confidence < 1:
        raise ScoehrError(f"confidence={confidence} must be between 0 and 1, such as 0.95.")
    estimate_table = _convert_to_table(estimates, "estimates")
    error_table = _convert_to_table(standard_errors, "standard_errors")
    if len(estimate_table) != len(error_table) or set(estimate_table.columns) != set(error_table.columns):
        raise ScoehrError("estimates and standard_errors must have the same datasets and the same terms.")
    if (error_table <= 0).any(axis=None):
        raise ScoehrError("standard_errors must be positive.")
    means = estimate_table.mean()
    within_variances = (error_table[estimate_table.columns] ** 2).mean()
    errors = np.sqrt(within_variances * (synthetic_rows / real_rows + 1 / len(estimate_table)))
    half_widths = ndtri((1 + confidence) / 2) * errors
    return pd.DataFrame(
        {
            "estimate": means,
            "standard_error": errors,
            "lower": means - half_widths,
            "upper": means + half_widths,
            "p_value": 2 * ndtr(-(means / errors).abs()),
        }
    )


def _convert_to_table(values: DatasetValues, parameter_name: str) -> pd.DataFrame:
    """Return `values` with a row per dataset and a column per term."""
    table = pd.DataFrame(values).astype(float)
    if table.empty:
        raise ScoehrError(f"{parameter_name} needs an entry for at least one dataset.")
    incomplete_terms = table.columns[~np.isfinite(table).all()]
    if len(incomplete_terms):
        raise ScoehrError(
            f"{parameter_name} has no finite value for the term {incomplete_terms[0]!r} in some datasets. A category"
            " may be absent from them: sample larger datasets."
        )
    return table
