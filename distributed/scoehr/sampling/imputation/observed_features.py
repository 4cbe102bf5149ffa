"""Encode partially observed rows as the tokens and quantiles that each model feature may take."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from scoehr.common.missing_values import is_missing_label
from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumns
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.conditions.token_masks import build_token_mask, iterate_constraint_arcs, map_to_determinant_column
from scoehr.schema.constraints import ParsedTable


@dataclass(frozen=True)
class ObservedTokenMasks:
    """The tokens and quantiles that are consistent with the observed values of each row."""

    token_masks: list[np.ndarray]
    """For each token column, booleans of shape (tokens, rows)."""
    quantile_intervals: np.ndarray
    """Shape (rows, Gaussianized columns, 2). An unobserved value has the interval from 0 to 1."""

    @classmethod
    def from_table(cls, table: ParsedTable, codec: TableCodec, imputed_columns: list[str]) -> Self:
        """Encode a partially observed table.

        Args:
            table: Every modeled column, with `UNKNOWN_LABEL` for unobserved values.
            codec: The model's codec.
            imputed_columns: Columns whose unobserved values must not be missing, unless a rule requires it.
        """
        features = codec.transform_table(table.columns, len(table))
        encoded = codec.encode_features(features, np.arange(len(table)))
        masks = {
            name: _build_observed_mask(tokens, len(codec.column_encoders[name].token_frequencies))
            for name, tokens in zip(codec.token_columns, encoded["tokens"].T, strict=True)
        }
        for name in codec.dependent_columns:
            encoder = codec.column_encoders[name]
            tokens = encoder.encode_values(features[name])[0][features[name].value_indices]
            dependent_mask = _build_observed_mask(tokens, len(encoder.token_frequencies))
            determinant_name, restriction = map_to_determinant_column(codec, name, dependent_mask)
            _restrict_mask_if_feasible(masks[determinant_name], restriction)
        _apply_inverse_lookups(table.columns, codec, masks, encoded["quantiles"])
        _apply_pairwise_masks(codec, masks)
        for feature_name, (column_name, _) in codec.transform_pipeline.describe_features(table.column_types).items():
            if column_name in imputed_columns and feature_name in masks:
                encoder = codec.column_encoders[feature_name]
                non_missing_mask = build_token_mask(encoder, True, lambda label: not is_missing_label(label))
                _restrict_mask_if_feasible(masks[feature_name], non_missing_mask[:, None])
        return cls(list(masks.values()), encoded["quantiles"])

    def take_rows(self, row_indices: np.ndarray) -> "ObservedTokenMasks":
        """Return the masks and intervals of `row_indices`."""
        token_masks = [mask[:, row_indices] for mask in self.token_masks]
        return ObservedTokenMasks(token_masks, self.quantile_intervals[row_indices])

    @property
    def observed_tokens(self) -> np.ndarray:
        """Shape (rows, token columns), with -1 where several tokens are allowed."""
        tokens = np.array([_get_determined_tokens(mask) for mask in self.token_masks], np.int64)
        return tokens.reshape(-1, len(self.quantile_intervals)).T


def _build_observed_mask(tokens: np.ndarray, token_count: int) -> np.ndarray:
    """Return a one-hot mask of shape (token_count, rows), which allows every token where `tokens` is -1."""
    return (np.arange(token_count)[:, None] == tokens) | (tokens < 0)


def _get_determined_tokens(mask: np.ndarray) -> np.ndarray:
    """Return each row's only allowed token, or -1."""
    return np.where(mask.sum(0) == 1, mask.argmax(0), -1)


def _restrict_mask_if_feasible(mask: np.ndarray, restriction: np.ndarray) -> np.ndarray:
    """Intersect `mask` with `restriction` in place, in the rows where a token remains.

    The observed values may themselves violate a rule.
    """
    is_infeasible = ~(mask & restriction).any(0)
    mask &= restriction | is_infeasible
    return mask


def _apply_pairwise_masks(codec: TableCodec, masks: dict[str, np.ndarray]) -> None:
    """Remove the tokens that are incompatible with the determined token of another column, in one pass."""
    determined_tokens = {name: _get_determined_tokens(mask) for name, mask in masks.items()}
    for source_name, target_name, is_compatible in iterate_constraint_arcs(codec):
        source_tokens = determined_tokens[source_name]
        row_indices = np.flatnonzero((determined_tokens[target_name] < 0) & (source_tokens >= 0))
        if len(row_indices):
            target_mask = masks[target_name]
            restriction = is_compatible[source_tokens[row_indices]].T
            target_mask[:, row_indices] = _restrict_mask_if_feasible(target_mask[:, row_indices], restriction)


def _apply_inverse_lookups(
    columns: ParsedColumns, codec: TableCodec, masks: dict[str, np.ndarray], quantile_intervals: np.ndarray
) -> None:
    """Restrict an unobserved lookup key, such as age, to match its observed output, such as an age band."""
    for transform in codec.transform_pipeline.transforms:
        if transform.key_column is None or not transform.features_apply_to_all_rows:
            continue
        output_name = transform.source_columns[0]
        output_column = columns[output_name]
        is_key_unobserved = columns[transform.key_column].has_label(UNKNOWN_LABEL)
        has_only_output = is_key_unobserved & ~output_column.has_label(UNKNOWN_LABEL)
        candidate_indices = np.flatnonzero(has_only_output)
        value_indices = output_column.value_indices[candidate_indices]
        for value_index in np.unique(value_indices):
            row_indices = candidate_indices[value_indices == value_index]
            key_masks, key_ranges = codec.encode_condition(output_name, output_column.take_rows(row_indices[:1]))
            for name in key_masks.keys() & masks.keys():
                restriction = key_masks[name][:, None]
                masks[name][:, row_indices] = _restrict_mask_if_feasible(masks[name][:, row_indices], restriction)
            for name, quantile_range in key_ranges.items():
                quantile_intervals[row_indices, codec.gaussianized_columns.index(name)] = quantile_range
