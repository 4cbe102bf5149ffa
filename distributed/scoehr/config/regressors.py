"""Functions of single columns, between which calibration matches the real table's regression coefficients."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

KNOT_Z_SCORES = np.linspace(-3, 3, 61)
"""The Gaussianized values at which the regressors of a continuous column are tabulated. They are constant beyond."""

AnalysisRole = Literal["outcome", "time", "covariate"]


@dataclass(frozen=True)
class Regressor:
    """A number on its own scale, its square, or the indicator of a category, as a regression would use them."""

    column: int
    """The index of a token column or, with `is_continuous`, of a continuous column."""
    is_continuous: bool
    values: np.ndarray
    """The value for each token, or at each of `KNOT_Z_SCORES`. A number is standardized, and is 0 where missing."""
    is_quadratic: bool = False
    role: AnalysisRole | None = None
    """The part that the regressor has in the analysis that the config declares."""
