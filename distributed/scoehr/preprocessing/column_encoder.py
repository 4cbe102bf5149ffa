"""Encode one protected feature as a token and, for a measurement, also as a quantile interval."""

import math
from functools import cached_property
from typing import Self

import numpy as np

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import Label, ParsedColumn
from scoehr.preprocessing.quantile_function import QuantileFunction
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.schema.column_types import OutputHead

MAX_DISCRETE_CARDINALITY = 24
MAX_NUMERIC_TOKEN_COUNT = 256
LOW_PERPLEXITY_THRESHOLD = 12
"""A numeric feature with at most this effective number of values is always tokenized."""
MIN_ROWS_PER_TOKEN = 400
MAX_HIGH_PERPLEXITY_COLUMNS = 8
"""The limit on other tokenized numeric features. The decoder's cost is quadratic in their number."""
_MAX_TOKENIZED_RARE_MASS = 0.02
_MAX_DISCRETE_RARE_MASS = 0.3
"""Limits on the probability mass outside the point masses: to tokenize a feature, and to treat it as discrete."""
_QUANTILE_EPSILON = 1e-12


class ColumnEncoder(FrozenModel):
    """Maps a feature's values to tokens: first the numeric bins in ascending order, and then `labels`.

    With the "score" head, all numbers are in one bin, and the quantile determines the number.
    """

    output_head: OutputHead
    labels: list[Label]
    quantile_function: QuantileFunction | None
    """None if the feature has no numbers."""
    bin_edges: list[float]
    """The quantiles that separate the numeric bins."""
    token_frequencies: list[float]
    """The fraction of training rows that have each token."""

    @classmethod
    def from_frequency_table(
        cls, frequencies: FrequencyTable, output_head: OutputHead, quantile_function: QuantileFunction | None
    ) -> Self:
        """Fit the encoder.

        Args:
            frequencies: The value counts of the feature.
            output_head: "choice" for one token per point mass, or "score" for a Gaussianized value.
            quantile_function: The distribution of the feature's numbers, or None if it has none.
        """
        bin_edges = quantile_function.compute_bin_edges() if quantile_function and output_head == "choice" else []
        encoder = cls(
            output_head=output_head,
            labels=list(frequencies.labels),
            quantile_function=quantile_function,
            bin_edges=bin_edges,
            token_frequencies=[],
        )
        tokens, _ = encoder.encode_values(ParsedColumn(frequencies.numbers, frequencies.labels, np.empty(0, int)))
        token_count = encoder.numeric_token_count + len(frequencies.labels)
        row_counts = np.bincount(tokens, frequencies.row_counts, minlength=token_count)
        return encoder.model_copy(update={"token_frequencies": (row_counts / row_counts.sum()).tolist()})

    @property
    def numeric_token_count(self) -> int:
        return len(self.bin_edges) + 1 if self.quantile_function else 0

    @cached_property
    def modal_token(self) -> int:
        return int(np.argmax(self.token_frequencies))

    def merge_numeric_bins(self) -> Self:
        """Return a copy with the "score" head, which has one token for all numbers."""
        bin_count = self.numeric_token_count
        frequencies = [sum(self.token_frequencies[:bin_count]), *self.token_frequencies[bin_count:]]
        return type(self)(
            output_head="score",
            labels=self.labels,
            quantile_function=self.quantile_function,
            bin_edges=[],
            token_frequencies=frequencies,
        )

    def encode_values(self, column: ParsedColumn) -> tuple[np.ndarray, np.ndarray]:
        """Encode the distinct values of `column`.

        Returns:
            The tokens, shape (value_count,), with -1 for an unseen value, and the quantile intervals, shape
            (value_count, 2). A label has the interval [0, 1], so its Gaussianized value is uninformative noise.
        """
        number_count = len(column.distinct_numbers)
        tokens = np.full(number_count + len(column.distinct_labels), -1, np.int32)
        quantile_intervals = np.tile(np.array([0, 1], np.float32), (len(tokens), 1))
        if self.quantile_function:
            lower_quantiles, upper_quantiles = self.quantile_function.compute_cdf_intervals(column.distinct_numbers)
            tokens[:number_count] = np.searchsorted(self.bin_edges, (lower_quantiles + upper_quantiles) / 2)
            quantile_intervals[:number_count] = np.column_stack([lower_quantiles, upper_quantiles])
        token_by_label = {label: token for token, label in enumerate(self.labels, self.numeric_token_count)}
        tokens[number_count:] = [token_by_label.get(label, -1) for label in column.distinct_labels]
        return tokens, quantile_intervals

    def compute_bin_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and the maximum of each numeric bin, both of shape (numeric_token_count,)."""
        if self.quantile_function is None:
            return np.empty(0), np.empty(0)
        edges = np.array([0, *self.bin_edges, 1])
        lower_bounds = self.quantile_function.compute_inverse_cdf(edges[:-1] + _QUANTILE_EPSILON)
        upper_bounds = self.quantile_function.compute_inverse_cdf(edges[1:] - _QUANTILE_EPSILON)
        return lower_bounds, upper_bounds

    def decode_tokens(self, tokens: np.ndarray, quantiles: np.ndarray | None, rng: np.random.Generator) -> ParsedColumn:
        """Decode one feature.

        Args:
            tokens: Shape (row_count,).
            quantiles: Shape (row_count,), or None to sample each quantile uniformly within the token's bin.
            rng: The generator for those quantiles.
        """
        quantile_function = self.quantile_function
        if quantile_function is None:
            return ParsedColumn(np.empty(0), tuple(self.labels), tokens)
        has_one_number_per_bin = (
            self.output_head == "choice"
            and len(quantile_function.point_masses) == self.numeric_token_count
            and not quantile_function.knots
        )
        if has_one_number_per_bin:
            return ParsedColumn(np.array(quantile_function.point_masses), tuple(self.labels), tokens)
        is_number = tokens < self.numeric_token_count
        if quantiles is None:
            edges = np.array([0, *self.bin_edges, 1])
            quantiles = rng.uniform(edges[tokens[is_number]], edges[tokens[is_number] + 1])
        else:
            quantiles = quantiles[is_number]
        numbers, number_indices = np.unique(quantile_function.compute_inverse_cdf(quantiles), return_inverse=True)
        value_indices = tokens.astype(np.int64) + len(numbers) - self.numeric_token_count
        value_indices[is_number] = number_indices
        return ParsedColumn(numbers, tuple(self.labels), value_indices)


def fit_column_encoders(
    frequency_tables: dict[str, FrequencyTable], default_heads: dict[str, OutputHead], k: int
) -> dict[str, ColumnEncoder]:
    """Fit an encoder for each feature, and select its output head.

    A numeric feature is tokenized if it has few values, or enough rows to learn each value. An individual value may
    have its own causes, such as a default oxygen saturation of 98 or one ward's panel of 29 tests. Tokens capture
    those, and a smooth Gaussianized value does not.

    Args:
        frequency_tables: The value counts of each feature, after disclosure control.
        default_heads: The features to encode, each with the output head of its column type.
        k: The number of distinct patients that a number needs in order to be stored.
    """
    quantile_functions = {
        name: QuantileFunction.from_frequency_table(frequency_tables[name], k)
        for name in default_heads
        if len(frequency_tables[name].numbers)
    }
    perplexities = {name: _compute_perplexity(function) for name, function in quantile_functions.items()}
    candidates = []
    for name, perplexity in perplexities.items():
        frequencies = frequency_tables[name]
        numeric_row_count = frequencies.row_counts[: len(frequencies.numbers)].sum()
        if LOW_PERPLEXITY_THRESHOLD < perplexity <= numeric_row_count / MIN_ROWS_PER_TOKEN:
            candidates.append(name)
    tokenized_names = sorted(candidates, key=perplexities.__getitem__)[:MAX_HIGH_PERPLEXITY_COLUMNS]

    def select_output_head(name: str) -> OutputHead:
        if name not in quantile_functions or name in tokenized_names or perplexities[name] <= LOW_PERPLEXITY_THRESHOLD:
            return "choice"
        is_discrete = (
            len(quantile_functions[name].point_masses) <= MAX_DISCRETE_CARDINALITY
            and sum(quantile_functions[name].knot_probabilities) <= _MAX_DISCRETE_RARE_MASS
        )
        return default_heads[name] if is_discrete else "score"

    return {
        name: ColumnEncoder.from_frequency_table(
            frequency_tables[name], select_output_head(name), quantile_functions.get(name)
        )
        for name in default_heads
    }


def _compute_perplexity(quantile_function: QuantileFunction) -> float:
    """Return the effective number of values, or infinity if there cannot be one token per value."""
    if (
        sum(quantile_function.knot_probabilities) >= _MAX_TOKENIZED_RARE_MASS
        or len(quantile_function.point_masses) > MAX_NUMERIC_TOKEN_COUNT
    ):
        return math.inf
    probabilities = np.array(quantile_function.point_mass_probabilities)
    # The tolerance keeps rounding error from lifting a uniform distribution over a threshold.
    return float(np.exp(-probabilities @ np.log(probabilities))) - 1e-6
