"""Stratified sampling: parse `--balance` into weighted groups, and assign output rows to them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scoehr.common.errors import ScoehrError
from scoehr.common.parsed_column import RARE_LABEL
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.conditions.parser import build_condition_from_value, get_modeled_column_domain, parse_conditions
from scoehr.sampling.conditions.predicates import Condition
from scoehr.schema.column_types import CodeListType

BalanceSpec = str | Mapping[str, Mapping[Any, float]]
"""`COL` for equal weights, `COL=A:0.7,B:0.3`, or `{COL: {A: 0.7, B: 0.3}}`."""

WeightedGroup = tuple[list[Condition], float]
"""The conditions of a group, and its unnormalized weight."""

MAX_GROUP_COUNT = 50
_INVERSE_GOLDEN_RATIO = 0.618


def parse_balance(balance: BalanceSpec, codec: TableCodec) -> tuple[list[WeightedGroup], bool]:
    """Parse `balance` against `codec`. Return the groups, and whether the user listed them explicitly."""
    if isinstance(balance, str) and (balance in codec.table_schema.columns or "=" not in balance):
        return _build_equal_groups(balance, codec), False
    try:
        groups = _parse_explicit_groups(balance, codec)
    except (ValueError, TypeError, AttributeError):
        groups = []
    if not groups or not all(0 < weight < math.inf for _, weight in groups):
        raise ScoehrError(
            f"Cannot parse --balance {balance!r}. "
            "Name one column: COL for equal weights, or COL=A:0.7,B:0.3 with weights above 0."
        )
    return groups, True


def _build_equal_groups(column_name: str, codec: TableCodec) -> list[WeightedGroup]:
    """Return one group of weight 1 for each category of `column_name`, except missing and rare values."""
    domain = get_modeled_column_domain(column_name, codec, "--balance")
    categories = [label for label in domain.non_missing_labels if label != RARE_LABEL]
    encoder = codec.column_encoders.get(column_name)
    if encoder and encoder.quantile_function and not encoder.quantile_function.knots:
        categories += [f"{number:.15g}" for number in encoder.quantile_function.point_masses]
    elif domain.numeric_bounds:
        categories = []
    if not 0 < len(categories) <= MAX_GROUP_COUNT or isinstance(domain.column_type, CodeListType):
        raise ScoehrError(
            f"--balance with equal weights requires a column of 1 to {MAX_GROUP_COUNT} categories. List the groups of "
            f"{column_name!r} and their weights instead, as in {column_name}=A:1,B:1 or {column_name}=..64:1,65..:1."
        )
    return [([build_condition_from_value(column_name, category, codec)], 1.0) for category in categories]


def _parse_explicit_groups(balance: BalanceSpec, codec: TableCodec) -> list[WeightedGroup]:
    if isinstance(balance, str):
        column_name, _, group_list = balance.partition("=")
        items = [item.rpartition(":") for item in group_list.split(",")]
        return [(parse_conditions(f"{column_name}={value}", codec), float(weight)) for value, _, weight in items]
    [(column_name, weight_by_value)] = balance.items()
    return [
        ([build_condition_from_value(column_name, value, codec)], float(weight))
        for value, weight in weight_by_value.items()
    ]


def assign_groups(row_range: range, total_row_count: int, weights: Sequence[float]) -> np.ndarray:
    """Assign output rows to groups, with exact counts over the whole output.

    The rows are permuted with a golden-ratio stride, so every contiguous range is also nearly proportional.

    Args:
        row_range: The indices of the rows to assign.
        total_row_count: The number of rows in the whole output.
        weights: The unnormalized weight of each group.

    Returns:
        Group indices, shape (len(row_range),).
    """
    group_ends = np.rint(np.cumsum(weights) / sum(weights) * total_row_count)
    stride_candidates = range(round(_INVERSE_GOLDEN_RATIO * total_row_count), total_row_count + 1)
    stride = next(candidate for candidate in stride_candidates if math.gcd(candidate, total_row_count) == 1)
    first_position = row_range.start * stride % total_row_count
    positions = (first_position + np.arange(len(row_range)) * stride) % total_row_count
    return np.searchsorted(group_ends, positions, "right")
