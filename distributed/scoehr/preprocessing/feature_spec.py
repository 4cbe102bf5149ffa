"""Build the `FeatureSpec`, which describes the arrays of a codec to a model."""

from scoehr.config.features import FeatureSpec
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.min_max_features import compute_scaled_quantile_curves, compute_token_coordinates
from scoehr.preprocessing.sequences.fit import find_terminal_tokens
from scoehr.schema.constraints import get_code_list_constraints


def build_feature_spec(codec: TableCodec) -> FeatureSpec:
    """Return the specification of the arrays that `codec` encodes."""
    encoders = [codec.column_encoders[name] for name in codec.token_columns]
    index_by_name = {name: index for index, name in enumerate(codec.token_columns)}
    feature_spec = FeatureSpec.from_token_frequencies(
        [encoder.token_frequencies for encoder in encoders],
        [index_by_name.get(name, -1) for name in codec.gaussianized_columns],
        {index: encoder.numeric_token_count for index, encoder in enumerate(encoders)},
    )
    if codec.sequence_statistics:
        visit_fields = {
            "has_visits": True,
            "terminal_tokens": find_terminal_tokens(codec),
            "visit_group_boundaries": codec.sequence_statistics.visit_group_starts,
        }
        feature_spec = feature_spec.model_copy(update=visit_fields)
    code_tokens, code_prefix_groups = find_medical_code_tokens(codec)
    return feature_spec.model_copy(
        update={
            "code_tokens": code_tokens,
            "code_prefix_groups": code_prefix_groups,
            "token_coordinates": compute_token_coordinates(codec),
            "quantile_curves": compute_scaled_quantile_curves(codec),
            "flag_groups": feature_spec.find_flag_groups(codec.token_columns, [encoder.labels for encoder in encoders]),
        }
    )


def find_medical_code_tokens(codec: TableCodec) -> tuple[list[tuple[int, int, int]], list[tuple[int, int]]]:
    """Find the tokens of `codec` that represent a code of a code list.

    Returns:
        The token column index, the token and the code ID of each such token. Also, for each code ID, the IDs of the
        code's two-character and one-character prefixes, by which ICD and ATC group their codes.
    """
    # A list is identified by its first column, after which its features are named.
    list_name_by_column = {
        name: constraint.columns[0]
        for constraint in get_code_list_constraints(codec.table_schema.rules)
        for name in constraint.columns
    }
    descriptions = codec.transform_pipeline.describe_features(codec.table_schema.modeled_columns)
    code_ids: dict[tuple[str, str], int] = {}
    code_tokens = []
    for column_index, name in enumerate(codec.token_columns):
        list_name = list_name_by_column.get(descriptions[name][0]) if name in descriptions else None
        if not list_name:
            continue
        codes = codec.column_encoders[name].labels
        flag_prefix = f"{list_name} [has "
        if name.startswith(flag_prefix):
            flag_code = name.removeprefix(flag_prefix)[:-1]
            codes = [flag_code if label == "yes" else None for label in codes]
        for token, code in enumerate(codes):
            if code:
                code_tokens.append((column_index, token, code_ids.setdefault((list_name, code), len(code_ids))))
    prefix_ids: dict[tuple[str, str], int] = {}
    prefix_groups = []
    for list_name, code in code_ids:
        long_prefix_id = prefix_ids.setdefault((list_name, code[:2]), len(prefix_ids))
        short_prefix_id = prefix_ids.setdefault((list_name, code[:1]), len(prefix_ids))
        prefix_groups.append((long_prefix_id, short_prefix_id))
    return code_tokens, prefix_groups
