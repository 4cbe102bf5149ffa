"""Optimizer settings that modules declare for their own parameters, so that no attribute name affects training."""

from typing import Literal, NamedTuple

from torch import Tensor

WhiteningMode = Literal["none", "both sides", "columns"]
"""The axes with a full preconditioner. "columns" uses a diagonal one for rows, for tables with a row per token."""


class ParameterGroup(NamedTuple):
    """The optimizer settings of a parameter."""

    whitening: WhiteningMode
    """How Shampoo preconditions a matrix's gradient."""
    epsilon: float
    """Adam's epsilon, where the gradient is not whitened. A large one damps weights that few rows support."""


type ParameterGroups = dict[Tensor, ParameterGroup]
"""A parameter that is not listed belongs to DEFAULT_GROUP."""

DEFAULT_GROUP = ParameterGroup("none", 1e-4)
DENSE_MATRIX_GROUP = ParameterGroup("both sides", 0)
EMBEDDING_TABLE_GROUP = ParameterGroup("columns", 0)
UNDAMPED_GROUP = ParameterGroup("none", 1e-8)
PAIRWISE_TABLE_GROUP = ParameterGroup("none", 3e-3)
"""Most pairs of codes are rare. Undamped, they overfit and trigger early stopping before frequent pairs are learned."""
