"""The types of a model's inputs."""

from dataclasses import dataclass

from torch import Tensor

Batch = dict[str, Tensor]
"""Tensors by name, each with one entry per row.

Every training batch has "tokens", shape (rows, token columns), and "quantiles", shape (rows, continuous columns, 2),
which holds each cell's quantile interval. The interval of a cell without a numeric value is [0, 1].
"""

HistoryBatch = Batch
"""A summary of each row's earlier visits. A token is -1 where there is none.

- "visit": the 1-based visit number, or 0 if the history is unknown.
- "previous": the tokens of the previous visit.
- "earlier": each column's latest non-reference token from earlier visits.
- "measured": a summary of the earlier Gaussianized values.

A step of a child table also has:

- "context": the features of its parent, its ancestors and its position, shape (rows, context size).
- "series": the state of each series, shape (rows, series, `SERIES_FEATURE_COUNT`).
- "excluded_quantiles": the interval that a continuous value avoids because it would be a repeat, or an empty one.
- "recent_items" and "recent_classes": the latest distinct tokens of the item column, and how recent each is.
"""

HISTORY_KEYS = ("visit", "previous", "earlier", "measured")
CONTEXT_KEYS = ("context", "series", "excluded_quantiles", "recent_items", "recent_classes")


def get_history_keys(batch: Batch) -> tuple[str, ...]:
    """Return the keys of `batch`, a batch with visits, that belong to its `HistoryBatch`."""
    return HISTORY_KEYS + CONTEXT_KEYS if "context" in batch else HISTORY_KEYS


@dataclass(frozen=True)
class ObservedFeatures:
    """The observed cells of the leading rows of a batch. The remaining rows are entirely unobserved."""

    tokens: Tensor
    """Shape (rows, token columns), with -1 where unobserved."""
    gaussianized_values: Tensor
    """Shape (rows, continuous columns), with NaN where unobserved."""
