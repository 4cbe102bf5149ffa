"""Fit a codec: transform the columns to features, apply disclosure control, and fit the encoders."""

import base64

import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.formatting import format_name_list
from scoehr.common.parsed_column import ParsedColumns
from scoehr.preprocessing.code_exclusions import find_code_exclusions
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.column_encoder import fit_column_encoders
from scoehr.preprocessing.transforms import FitContext, TransformPipeline
from scoehr.preprocessing.transforms.expressions import ExpressionTransform
from scoehr.privacy.disclosure_control import DisclosureControl
from scoehr.privacy.frequency_table import FrequencyTable, build_frequency_tables
from scoehr.privacy.metadata_filter import redact_schema_metadata
from scoehr.schema.column_types import CategoryType, CodeListType, ModeledType, PresenceType
from scoehr.schema.constraints import get_code_list_constraints
from scoehr.schema.table_schema import Schema

CODE_CARDINALITY_THRESHOLD = 30
"""A category with more labels is treated as a column of codes when exclusions are mined."""
MAX_VIOLATION_FRACTION = 0.25
"""A constraint that a greater fraction of the real rows violate is assumed to be an error in the schema."""

_FeatureDescriptions = dict[str, tuple[str, ModeledType]]
"""The source column and the type of each feature."""


def fit_codec(schema: Schema, context: FitContext) -> tuple[TableCodec, ParsedColumns, dict[str, float]]:
    """Fit the codec of a table.

    Disclosure control is fitted twice: on the features, which the model trains on, and on the transformed source
    columns, so that values reconstructed from several features also stay within bounds.

    Args:
        schema: The complete schema of the table.
        context: The real rows.

    Returns:
        The codec, the protected features, and the fraction of each column's cells that disclosure control modified.

    Raises:
        ScoehrError: If the data contradicts a constraint, or the constraints conflict.
    """
    schema = sanitize_rules(schema, context)
    column_types = schema.modeled_columns
    k = context.privacy_config.k
    pipeline = TransformPipeline.from_constraints(context, schema.rules)
    descriptions = pipeline.describe_features(column_types)

    features = pipeline.transform_columns(context.table)
    feature_control, frequency_tables = _fit_disclosure_control(features, descriptions, column_types, context)
    modified_features = {name: features[name] for name in descriptions if feature_control.modified_fractions[name]}
    protected_features = feature_control.protect_columns(modified_features)
    features |= protected_features
    frequency_tables |= build_frequency_tables(protected_features, context.patient_ids, k)

    source_columns = {
        name: context.table.columns[name]
        for name in pipeline.transform_by_column
        if not isinstance(column_types[name], CodeListType)
    }
    source_descriptions = {name: (name, column_types[name]) for name in source_columns}
    source_control, _ = _fit_disclosure_control(source_columns, source_descriptions, column_types, context)
    source_tables = build_frequency_tables(source_control.protect_columns(source_columns), context.patient_ids, k)
    arrow_schema = _build_output_arrow_schema(pipeline, frequency_tables | source_tables, column_types, context)

    modified_fractions = dict.fromkeys(column_types, 0.0) | source_control.modified_fractions
    for name, (source_name, _) in descriptions.items():
        modified_row_count = feature_control.modified_fractions[name] * frequency_tables[name].row_counts.sum()
        modified_fractions[source_name] = max(modified_fractions[source_name], modified_row_count / len(context.table))
    for transform in pipeline.transforms:
        modified_fractions |= transform.get_modified_fractions()

    default_heads = {name: feature_type.output_head for name, (_, feature_type) in descriptions.items()}
    codec = TableCodec(
        table_schema=schema,
        serialized_arrow_schema=base64.b64encode(arrow_schema.serialize()).decode(),
        transform_pipeline=pipeline,
        column_encoders=fit_column_encoders(frequency_tables, default_heads, k),
        column_bounds={
            name: source_control.get_column_bounds(name)
            for name, transform in pipeline.transform_by_column.items()
            if transform.requires_clip_bounds
        },
        rare_flag_sampler=feature_control.rare_flag_sampler,
        code_exclusions=find_code_exclusions(features, _find_code_column_groups(schema, pipeline, features), context),
        masks_derived_columns=True,
    )
    return codec, features, modified_fractions


def _fit_disclosure_control(
    columns: ParsedColumns,
    descriptions: _FeatureDescriptions,
    column_types: dict[str, ModeledType],
    context: FitContext,
) -> tuple[DisclosureControl, dict[str, FrequencyTable]]:
    """Fit disclosure control on the described `columns`, and also return their unprotected frequency tables."""
    frequency_tables = build_frequency_tables(
        {name: columns[name] for name in descriptions}, context.patient_ids, context.privacy_config.k
    )
    feature_types = {}
    dtypes = {}
    for name, (source_name, feature_type) in descriptions.items():
        feature_types[name] = feature_type
        # Only a feature that has its source column's type is rendered in that column's Arrow type.
        has_source_type = feature_type is column_types[source_name]
        dtypes[name] = context.arrow_schema.field(source_name).type if has_source_type else pa.string()
    return DisclosureControl(frequency_tables, feature_types, dtypes, context.privacy_config), frequency_tables


def _build_output_arrow_schema(
    pipeline: TransformPipeline,
    frequency_tables: dict[str, FrequencyTable],
    column_types: dict[str, ModeledType],
    context: FitContext,
) -> pa.Schema:
    """Return the input's Arrow schema with redacted metadata, and with dictionary indices wide enough for samples."""
    # The file metadata of a presence column describes the withheld values, so the column is treated as unmodeled.
    modeled_tables = {
        name: frequencies
        for name, frequencies in frequency_tables.items()
        if not isinstance(column_types.get(name), PresenceType)
    }
    arrow_schema = redact_schema_metadata(context.arrow_schema, modeled_tables, context.privacy_config.k)
    for name, transform in pipeline.transform_by_column.items():
        field = arrow_schema.field(name)
        # Each column of a code set may receive any of the list's codes, and a concatenation any combination of parts.
        is_concatenation = isinstance(transform, ExpressionTransform) and transform.writes_all_results
        if (transform.encodes_code_set or is_concatenation) and pa.types.is_dictionary(field.type):
            wide_dtype = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            arrow_schema = arrow_schema.set(arrow_schema.get_field_index(name), field.with_type(wide_dtype))
    return arrow_schema


def _find_code_column_groups(schema: Schema, pipeline: TransformPipeline, features: ParsedColumns) -> list[list[str]]:
    """Return the groups of code features: each code set feature, each short list, and each other large category."""
    column_types = schema.modeled_columns
    category_names = [
        name for name, column_type in column_types.items() if isinstance(column_type, CategoryType) and name in features
    ]
    code_set_features = [
        [name]
        for transform in pipeline.transforms
        if transform.encodes_code_set
        for name in transform.get_feature_types(column_types)
    ]
    short_lists = [
        constraint.columns
        for constraint in get_code_list_constraints(schema.rules)
        if set(constraint.columns) <= set(category_names)
    ]
    large_categories = [
        [name]
        for name in category_names
        if len(features[name].distinct_labels) > CODE_CARDINALITY_THRESHOLD
        and not any(name in columns for columns in short_lists)
    ]
    return [*code_set_features, *short_lists, *large_categories]


def sanitize_rules(schema: Schema, context: FitContext) -> Schema:
    """Return `schema` without the rare values of `context` in its rules. Raise if the data contradicts a rule."""
    constraints = []
    for constraint in schema.rules:
        violation_fraction = constraint.find_violations(context.table).mean()
        if violation_fraction > MAX_VIOLATION_FRACTION:
            raise ScoehrError(
                f"The schema's {constraint.rule!r} rule on {format_name_list(constraint.column_names)} fails in "
                f"{violation_fraction:.0%} of rows, above the limit of {MAX_VIOLATION_FRACTION:.0%}."
            )
        # `why` may state the number of violations, which describes a few patients, so it is not stored either.
        redacted_constraint = constraint.model_copy(update={"why": constraint.why and "found in the data"})
        sanitized_constraint = redacted_constraint.drop_rare_values(context.is_common_value)
        if sanitized_constraint:
            sanitized_constraint = sanitized_constraint.drop_rare_combinations(context.table, context.is_common_subset)
        if sanitized_constraint:
            constraints.append(sanitized_constraint)
    return schema.model_copy(update={"rules": constraints})
