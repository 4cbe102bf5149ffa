"""Fixtures that pass a table through disclosure control and the codec, without training a model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import ndtri

from scoehr.config.privacy import PrivacyConfig
from scoehr.io.dataframes import convert_arrow_to_frame, convert_frame_to_arrow
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema

_QUANTILE_EPSILON = 1e-9


def gaussianize_quantiles(quantiles):
    return ndtri(quantiles.clip(_QUANTILE_EPSILON, 1 - _QUANTILE_EPSILON))


def sample_training_rows(training_set, rng, relative_range):
    """Return the tokens of all encoded rows, and Gaussianized values from within their quantile intervals.

    `relative_range` is the part of each interval to sample from.
    """
    splits = (training_set.train_arrays, training_set.validation_arrays)
    tokens = np.concatenate([arrays["tokens"] for arrays in splits])
    intervals = np.concatenate([arrays["quantiles"] for arrays in splits]).astype(float)
    widths = intervals[..., 1] - intervals[..., 0]
    return tokens, gaussianize_quantiles(intervals[..., 0] + widths * rng.uniform(*relative_range, widths.shape))


def reload_codec(codec):
    return TableCodec.model_validate_json(codec.model_dump_json())


@pytest.fixture
def round_trip_table():
    """Return a function that protects, encodes and decodes a table, as a perfect model would.

    The function returns the decoded table and the codec, reloaded from JSON.
    """

    def run_round_trip(table, declared_schema=None):
        rng = np.random.default_rng(0)
        training_set = TrainingSet.from_table(table, infer_schema(table, declared_schema), PrivacyConfig(), seed=0)
        codec = reload_codec(training_set.codec)
        tokens, gaussianized_values = sample_training_rows(training_set, rng, (0.01, 0.99))
        return codec.decode_table(tokens, gaussianized_values, range(len(tokens)), len(tokens), rng), codec

    return run_round_trip


@pytest.fixture
def stored_bytes():
    """Return a function that serializes everything a codec stores about its table, with the Arrow schema decoded."""
    return lambda codec: codec.model_dump_json().encode() + codec.output_arrow_schema.serialize().to_pybytes()


@dataclass
class FittedTable:
    """A table with its schema and reloaded codec, and the samples of the best and the worst possible model."""

    table: pa.Table
    schema: Schema
    training_set: TrainingSet
    codec: TableCodec

    def describe_constraints(self, rule=None):
        """Return the descriptions of the schema's constraints, or only of those whose tag is `rule`."""
        return [str(constraint) for constraint in self.schema.rules if rule in (None, constraint.rule)]

    def _decode_valid_rows(self, tokens, gaussianized_values, rng):
        return self.codec.decode_valid_rows(tokens, gaussianized_values, range(len(tokens)), len(tokens), rng)

    def decode_training_rows(self):
        """Return the decoded training rows, without any that would be rejected."""
        rng = np.random.default_rng(0)
        tokens, gaussianized_values = sample_training_rows(self.training_set, rng, (0.2, 0.8))
        return convert_arrow_to_frame(self._decode_valid_rows(tokens, gaussianized_values, rng))

    def sample_independent_rows(self, row_count=4000):
        """Return the valid rows among `row_count` samples of independent features.

        A property that holds in these rows holds for any model.
        """
        rng = np.random.default_rng(0)
        marginals = [self.codec.column_encoders[name].token_frequencies for name in self.codec.token_columns]
        token_columns = [rng.choice(len(frequencies), row_count, p=frequencies) for frequencies in marginals]
        tokens = np.array(token_columns, np.int16).reshape(-1, row_count).T
        quantiles = rng.random((row_count, len(self.codec.gaussianized_columns)))
        table = self._decode_valid_rows(tokens, gaussianize_quantiles(quantiles), rng)
        assert not any(self.schema.count_violations(table, self.table))
        return convert_arrow_to_frame(table)


@pytest.fixture(scope="session")
def fit_table():
    """Return a function that builds a `FittedTable` from columns, a YAML schema and privacy settings."""

    def build_fitted_table(columns, schema_yaml="", **privacy_settings):
        table = convert_frame_to_arrow(pd.DataFrame(columns))
        schema = infer_schema(table, Schema.from_yaml(schema_yaml, "schema.yaml"))
        training_set = TrainingSet.from_table(table, schema, PrivacyConfig(**privacy_settings), seed=0)
        return FittedTable(table, schema, training_set, reload_codec(training_set.codec))

    return build_fitted_table
