"""The codec between a table and the arrays that the model trains on and generates."""

import base64
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.special import ndtr

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumn, ParsedColumns
from scoehr.common.seeding import SampleSeed
from scoehr.preprocessing.column_encoder import ColumnEncoder
from scoehr.preprocessing.cyclical_features import compute_cyclic_angles
from scoehr.preprocessing.formula_inversion import find_formula_keys, move_results_into_bounds
from scoehr.preprocessing.sequence_statistics import HAS_NEXT_VISIT_COLUMN, SequenceStatistics
from scoehr.preprocessing.token_masks import ConstraintMasks, repair_order_violations
from scoehr.preprocessing.transforms import TransformPipeline
from scoehr.preprocessing.transforms.base import ColumnTransform
from scoehr.preprocessing.transforms.derived import OneHotCollapseTransform
from scoehr.privacy.disclosure_control import ColumnBounds
from scoehr.privacy.rare_value_suppression import RareFlagSampler
from scoehr.schema.column_types import IdentifierType, PresenceType, UnmodeledType
from scoehr.schema.column_types.unmodeled import DEFAULT_IDENTIFIER_PREFIX
from scoehr.schema.constraints import Constraint, ForbiddenCombinationConstraint, ParsedTable
from scoehr.schema.table_schema import Schema

_ENCODING_CHUNK_ROWS = 10_000
"""Not a power of two, at which transposing a chunk thrashes the CPU cache."""
_CONDITION_REPEAT_COUNT = 5
"""A date's week bin is assigned round-robin by row index, so this many copies of a date cover all its bins."""


class TableCodec(FrozenModel):
    """Encodes and decodes a table. It holds everything about the table that a saved model stores.

    `transform_pipeline` converts the table's columns to the model's features: it replaces dates, code lists and
    columns that constraints determine. Each feature is then a token and, for a measurement, a quantile interval.
    """

    table_schema: Schema
    serialized_arrow_schema: str
    """The input's column order and types, in Arrow's IPC format and base64."""
    transform_pipeline: TransformPipeline
    column_encoders: dict[str, ColumnEncoder]
    """The encoder of each feature."""
    column_bounds: dict[str, ColumnBounds]
    """The clip bounds of the columns that are reconstructed from features."""
    rare_flag_sampler: RareFlagSampler
    code_exclusions: list[ForbiddenCombinationConstraint]
    """Constraints between code features and small categories. They are applied as masks, and not checked afterward."""
    masks_derived_columns: bool = False
    """Whether a constraint on a flag of a one-hot group is a token mask. Otherwise violating rows are rejected."""
    sequence_statistics: SequenceStatistics | None = None
    """Set if the model generates visit sequences. The features then include `HAS_NEXT_VISIT_COLUMN`."""

    @cached_property
    def output_arrow_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.serialized_arrow_schema)))

    @cached_property
    def token_columns(self) -> list[str]:
        """The features that have more than one token, and whose token no other feature determines."""
        return [
            name
            for name, encoder in self.column_encoders.items()
            if len(encoder.token_frequencies) > 1 and name not in self.dependent_columns
        ]

    @cached_property
    def gaussianized_columns(self) -> list[str]:
        """The features whose numbers the model generates as standard normal values."""
        return [name for name, encoder in self.column_encoders.items() if encoder.output_head == "score"]

    @property
    def pairwise_masks(self) -> dict[tuple[str, str], np.ndarray]:
        """For token columns (a, b), `is_allowed[token of a, token of b]`. Decoding repairs violating samples."""
        return self._constraint_masks.pairwise_masks

    @property
    def dependent_columns(self) -> dict[str, tuple[str, np.ndarray]]:
        """For each feature that is not sampled, its determinant and its token for each token of the determinant."""
        return self._constraint_masks.dependent_columns

    @cached_property
    def cyclic_angles(self) -> dict[str, np.ndarray]:
        """For the token columns that are weekdays, months or hours, each token's angle, or NaN if it has none."""
        angles_by_name = {name: compute_cyclic_angles(name, self.column_encoders[name]) for name in self.token_columns}
        return {name: angles for name, angles in angles_by_name.items() if angles is not None}

    @cached_property
    def unmodeled_column_types(self) -> dict[str, UnmodeledType]:
        """The type that generates each identifier and text column, whether or not its presence is modeled."""
        withheld_types = {
            name: column_type.withheld
            for name, column_type in self.table_schema.columns.items()
            if isinstance(column_type, PresenceType)
        }
        return self.table_schema.unmodeled_columns | withheld_types

    @cached_property
    def _unenforced_constraints(self) -> list[Constraint]:
        return [self.table_schema.rules[index] for index in self.transform_pipeline.unenforced_constraint_indices]

    @cached_property
    def _constraint_masks(self) -> ConstraintMasks:
        constraints = [*self._unenforced_constraints, *self.code_exclusions]
        derived_values: dict[str, tuple[str, ParsedColumn]] = {}
        for transform in self.transform_pipeline.transforms:
            constraints += transform.get_feature_constraints()
            if self.masks_derived_columns and isinstance(transform, OneHotCollapseTransform):
                derived_values |= transform.decode_token_values(self.column_encoders)
        sampled_features = [
            name for name, transform in self.transform_pipeline.transform_by_column.items() if transform.requires_token
        ]
        column_types = self.table_schema.modeled_columns
        return ConstraintMasks(constraints, self.column_encoders, column_types, derived_values, sampled_features)

    def encode_table(
        self,
        columns: ParsedColumns,
        row_count: int,
        previous_visit_bounds: dict[str, np.ndarray] | None = None,
        rng: np.random.Generator | None = None,
    ) -> dict[str, np.ndarray]:
        """Encode a parsed table, by `transform_table` followed by `encode_features`.

        Args:
            columns: The table's columns. Columns may be omitted, and cells may be `UNKNOWN_LABEL`.
            row_count: The number of rows.
            previous_visit_bounds: See `transform_table`.
            rng: See `encode_features`.
        """
        features = self.transform_table(columns, row_count, previous_visit_bounds)
        return self.encode_features(features, np.arange(row_count), rng)

    def transform_table(
        self, columns: ParsedColumns, row_count: int, previous_visit_bounds: dict[str, np.ndarray] | None = None
    ) -> ParsedColumns:
        """Return the features of a parsed table.

        Args:
            columns: The table's columns. An omitted column is `UNKNOWN_LABEL` in every row.
            row_count: The number of rows.
            previous_visit_bounds: For each non-decreasing column, its bound from the patient's earlier visits, shape
                (row_count,).
        """
        column_types = self.table_schema.modeled_columns
        names = [*column_types, HAS_NEXT_VISIT_COLUMN] if self.sequence_statistics else list(column_types)
        unknown_column = ParsedColumn.from_constant(UNKNOWN_LABEL, row_count)
        all_columns = {name: columns.get(name, unknown_column) for name in names}
        table = ParsedTable(all_columns, column_types, previous_visit_bounds=previous_visit_bounds or {})
        return self.transform_pipeline.transform_columns(table)

    def encode_features(
        self, features: ParsedColumns, row_indices: np.ndarray, rng: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        """Encode features as arrays.

        Args:
            features: The result of `transform_table`.
            row_indices: The rows to encode, shape (row_count,).
            rng: If given, unknown tokens and tokens that violate a mask are resampled, as training requires.

        Returns:
            `tokens`, shape (row_count, token_column_count), and `quantiles`, shape (row_count,
            gaussianized_column_count, 2). An unknown value has the token -1 and the quantile interval [0, 1].
        """
        max_token_count = max((len(encoder.token_frequencies) for encoder in self.column_encoders.values()), default=1)
        tokens = np.empty((len(row_indices), len(self.token_columns)), np.min_scalar_type(-max_token_count))
        token_lookups = {
            name: self.column_encoders[name].encode_values(features[name])[0].astype(tokens.dtype)
            for name in self.token_columns
        }
        for start in range(0, len(row_indices), _ENCODING_CHUNK_ROWS):
            chunk_indices = row_indices[start : start + _ENCODING_CHUNK_ROWS]
            chunk_tokens = {
                name: token_lookup[features[name].value_indices[chunk_indices]]
                for name, token_lookup in token_lookups.items()
            }
            if rng:
                self._constraint_masks.resample_invalid_tokens(chunk_tokens, rng)
            chunk_size = len(chunk_indices)
            tokens[start : start + chunk_size] = np.array(list(chunk_tokens.values())).reshape(-1, chunk_size).T
        quantiles = np.empty((len(row_indices), len(self.gaussianized_columns), 2), np.float32)
        for column_index, name in enumerate(self.gaussianized_columns):
            _, quantile_intervals = self.column_encoders[name].encode_values(features[name])
            quantiles[:, column_index] = quantile_intervals[features[name].value_indices[row_indices]]
        return {"tokens": tokens, "quantiles": quantiles}

    def encode_condition(self, name: str, values: ParsedColumn) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Convert a condition on a table column to conditions on the model's features.

        The results are necessary but not always sufficient, so decoded rows must still be tested against the condition.

        Args:
            name: The table column.
            values: One row for each value that satisfies the condition.

        Returns:
            The allowed tokens of some token columns, shape (token_count,), and the quantile interval of some
            Gaussianized columns, shape (2,).
        """
        name, values = self.transform_pipeline.map_condition_to_key(name, values)
        name, values = find_formula_keys(
            name, values, self.transform_pipeline, self.column_encoders, self.table_schema.modeled_columns
        )
        values = values.take_rows(np.repeat(np.arange(len(values)), _CONDITION_REPEAT_COUNT))
        token_masks: dict[str, np.ndarray] = {}
        quantile_ranges = {}
        for feature_name, feature in self.transform_table({name: values}, len(values)).items():
            encoder = self.column_encoders[feature_name]
            tokens, quantiles = (array[feature.value_indices] for array in encoder.encode_values(feature))
            if not feature.has_label(UNKNOWN_LABEL).any() and tokens.max() >= 0:
                determinant, token_map = self._constraint_masks.find_root_determinant(feature_name)
                is_allowed = np.isin(token_map, tokens)
                if not is_allowed.all():
                    token_masks[determinant] = token_masks.get(determinant, True) & is_allowed
            if encoder.output_head == "score":
                quantile_range = np.array([quantiles[:, 0].min(), quantiles[:, 1].max()])
                if np.ptp(quantile_range) < 1:
                    quantile_ranges[feature_name] = quantile_range
        return token_masks, quantile_ranges

    def decode_table(
        self,
        tokens: np.ndarray,
        gaussianized_values: np.ndarray,
        row_range: range,
        total_row_count: int,
        rng: np.random.Generator,
        seed: SampleSeed | None = None,
    ) -> pa.Table:
        """Decode model output to a table, including the rows that violate a constraint.

        Args:
            tokens: Shape (row_count, token_column_count).
            gaussianized_values: Shape (row_count, gaussianized_column_count).
            row_range: The indices of these rows in the complete output, which determine their identifiers.
            total_row_count: The number of rows in the complete output.
            rng: The generator for details that the model output does not determine.
            seed: The seed of the generated identifiers.
        """
        columns, _ = self.reconstruct_columns(tokens, gaussianized_values, rng)
        return self.render_table(columns, row_range, total_row_count, seed)

    def decode_valid_rows(
        self,
        tokens: np.ndarray,
        gaussianized_values: np.ndarray,
        row_range: range,
        total_row_count: int,
        rng: np.random.Generator,
        seed: SampleSeed | None = None,
    ) -> pa.Table:
        """Decode only the rows that satisfy every constraint. The caller resamples any shortfall.

        Args:
            tokens: Shape (candidate_count, token_column_count).
            gaussianized_values: Shape (candidate_count, gaussianized_column_count).
            row_range: The output indices to fill, from the start. At most this many rows are returned.
            total_row_count: The number of rows in the complete output.
            rng: The generator for details that the model output does not determine.
            seed: The seed of the generated identifiers.
        """
        columns, violation_mask = self.reconstruct_columns(tokens, gaussianized_values, rng)
        accepted_indices = np.flatnonzero(~violation_mask)[: len(row_range)]
        accepted_columns = {name: column.take_rows(accepted_indices) for name, column in columns.items()}
        return self.render_table(accepted_columns, row_range[: len(accepted_indices)], total_row_count, seed)

    def reconstruct_columns(
        self,
        tokens: np.ndarray,
        gaussianized_values: np.ndarray,
        rng: np.random.Generator,
        override_column: Callable[[str, ParsedColumn], ParsedColumn] = lambda name, column: column,
        previous_visit_bounds: dict[str, np.ndarray] | None = None,
    ) -> tuple[ParsedColumns, np.ndarray]:
        """Decode model output to the table's modeled columns, which always lie within the clip bounds.

        Args:
            tokens: Shape (row_count, token_column_count).
            gaussianized_values: Shape (row_count, gaussianized_column_count).
            rng: The generator for details that the model output does not determine.
            override_column: Called with each column's name and values before other columns are derived from it. It
                may substitute observed values.
            previous_visit_bounds: See `transform_table`.

        Returns:
            The columns, and a mask of the rows that violate a constraint or had to be clipped, shape (row_count,).
        """
        features = self._decode_features(tokens, gaussianized_values, rng)
        column_types = self.table_schema.modeled_columns
        table = ParsedTable(
            {name: features[name] for name in column_types if name in features},
            column_types,
            previous_visit_bounds=previous_visit_bounds or {},
        )
        transform_by_column = self.transform_pipeline.transform_by_column
        table.columns.update(
            {
                name: override_column(name, column)
                for name, column in table.columns.items()
                if name not in transform_by_column
            }
        )

        def invert_transforms(transforms: Sequence[ColumnTransform]) -> np.ndarray:
            """Add the source columns of `transforms` to `table`, and return the mask of the clipped rows."""
            clipped_mask = np.zeros(len(tokens), bool)
            for transform in transforms:
                for name, column in transform.inverse_transform_columns(features, table, rng).items():
                    if name in self.column_bounds:
                        column, is_clipped = self.column_bounds[name].clip_column(column)
                        clipped_mask |= is_clipped
                    table.columns[name] = override_column(name, column)
            return clipped_mask

        transforms = self.transform_pipeline.transforms
        early_count = sum(transform.precedes_order_repair for transform in transforms)
        violation_mask = invert_transforms(transforms[:early_count])
        repair_order_violations(table, self._unenforced_constraints, self.column_encoders)
        sampled_columns = dict(table.columns)
        clipped_mask = invert_transforms(transforms[early_count:])
        moved_inputs = move_results_into_bounds(
            table, clipped_mask, self.transform_pipeline, self.column_encoders, self.column_bounds
        )
        if moved_inputs:
            table.columns.update(sampled_columns)
            table.columns.update({name: override_column(name, column) for name, column in moved_inputs.items()})
            clipped_mask = invert_transforms(transforms[early_count:])
        violation_mask |= clipped_mask
        for constraint in self._unenforced_constraints:
            violation_mask |= constraint.find_violations(table)
        columns = dict(table.columns)
        if self.sequence_statistics:
            columns[HAS_NEXT_VISIT_COLUMN] = features[HAS_NEXT_VISIT_COLUMN]
        return columns, violation_mask

    def render_table(
        self, columns: ParsedColumns, row_range: range, total_row_count: int, seed: SampleSeed | None = None
    ) -> pa.Table:
        """Convert parsed columns to a table in the input's format, and generate the unmodeled columns.

        Args:
            columns: The modeled columns.
            row_range: The indices of these rows in the complete output, which determine their identifiers.
            total_row_count: The number of rows in the complete output.
            seed: The seed of the generated identifiers.
        """
        column_types = self.table_schema.modeled_columns
        arrays = []
        for field in self.output_arrow_schema:
            if field.name in self.unmodeled_column_types:
                arrays.append(self.generate_unmodeled_column(field.name, columns, row_range, total_row_count, seed))
            else:
                arrays.append(column_types[field.name].render_column(columns[field.name], field.type))
        return pa.table(arrays, names=self.output_arrow_schema.names, metadata=self.output_arrow_schema.metadata)

    def generate_unmodeled_column(
        self,
        name: str,
        columns: ParsedColumns,
        row_range: range,
        total_row_count: int,
        seed: SampleSeed | None,
        repeat_counts: np.ndarray | None = None,
    ) -> pa.Array:
        """Generate an identifier or text column.

        Args:
            name: The column to generate.
            columns: The modeled columns. If `name` is among them, it determines which cells are missing.
            row_range: The indices of these rows in the complete output.
            total_row_count: The number of rows in the complete output.
            seed: The seed of the generated identifiers.
            repeat_counts: The number of rows of each patient. If given, `row_range` and `total_row_count` count
                patients, and each patient's value is repeated.
        """
        unmodeled_type = self.unmodeled_column_types[name]
        if repeat_counts is not None and name == self.table_schema.patient_key and unmodeled_type.kind == "text":
            # Only format 1 has a text key, which must still distinguish the patients.
            unmodeled_type = IdentifierType(prefix=DEFAULT_IDENTIFIER_PREFIX)
        dtype = self.output_arrow_schema.field(name).type
        values = unmodeled_type.generate_values(row_range, total_row_count, dtype, seed, name)
        if repeat_counts is not None:
            values = values.take(np.repeat(np.arange(len(row_range)), repeat_counts))
        column_type = self.table_schema.columns[name]
        return column_type.mask_values(values, columns[name]) if isinstance(column_type, PresenceType) else values

    def _decode_features(
        self, tokens: np.ndarray, gaussianized_values: np.ndarray, rng: np.random.Generator
    ) -> ParsedColumns:
        tokens_by_name = dict(zip(self.token_columns, np.array(tokens.T, order="C"), strict=True))
        self._constraint_masks.resample_invalid_tokens(tokens_by_name, rng)
        tokens_by_name |= {
            name: token_map[tokens_by_name[determinant]]
            for name, (determinant, token_map) in self.dependent_columns.items()
        }
        quantiles = ndtr(gaussianized_values.T.astype(np.float64))
        quantiles_by_name = dict(zip(self.gaussianized_columns, quantiles, strict=True))
        constant_tokens = np.zeros(len(tokens), np.int8)
        features = {
            name: encoder.decode_tokens(tokens_by_name.get(name, constant_tokens), quantiles_by_name.get(name), rng)
            for name, encoder in self.column_encoders.items()
        }
        return self.rare_flag_sampler.sample_flags(features, rng)
