"""Build the regressors of a codec's features, and mark those of the declared analysis."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, softmax

from scoehr.common.column_expression import split_column_expression
from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.missing_values import is_false_label, is_missing_label, is_true_label
from scoehr.common.parsed_column import ParsedColumn
from scoehr.config.regressors import KNOT_Z_SCORES, AnalysisRole, Regressor
from scoehr.config.root import Config
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.column_encoder import ColumnEncoder
from scoehr.preprocessing.transforms.derived import FormulaTransform
from scoehr.preprocessing.transforms.expressions import ExpressionTransform
from scoehr.schema.column_types import CategoryType, CodeListType, DateType
from scoehr.schema.constraints.arithmetic import is_numeric_type
from scoehr.schema.parsed_table import match_distinct_values

MAX_CATEGORY_COUNT = 24
"""Only this many of a column's most frequent categories have an indicator."""
MAX_STANDARDIZED_VALUE = 4.0
"""Numbers are winsorized at this many standard deviations, so that a few patients do not determine a coefficient."""
_POINTS_PER_BIN = 16
_KNOT_WEIGHTS = softmax(-(KNOT_Z_SCORES**2) / 2)


def build_regressors(codec: TableCodec, config: Config) -> list[Regressor]:
    """Return the regressors of every feature that the model generates.

    Args:
        codec: Supplies the features and their distributions. No real row is read.
        config: Its `target`, `time` and `covariates` determine the roles.

    Raises:
        ScoehrError: If `config` names a column that is absent, is not modeled or is unsuitable for its role.
    """
    roles = _resolve_feature_roles(codec, config)
    target_name, target_value = split_column_expression(config.target or "", codec.table_schema.columns)
    regressors: list[Regressor] = []
    for column, name in enumerate(codec.gaussianized_columns):
        numeric_regressors = _build_continuous_regressors(column, codec.column_encoders[name])
        regressors += [replace(regressor, role=roles.get(name)) for regressor in numeric_regressors]
    for column, name in enumerate(codec.token_columns):
        encoder = codec.column_encoders[name]
        role = roles.get(name)
        value = target_value if name == target_name else None
        positive_token = _find_positive_token(encoder, value) if role == "outcome" else None
        is_category = isinstance(codec.table_schema.columns.get(name), CategoryType)
        is_transformed = name in codec.transform_pipeline.transform_by_column
        if value is not None and positive_token is None and is_category and not is_transformed:
            raise ScoehrError(
                f"--target {config.target!r} matches no patient, or fewer than the privacy threshold k. "
                "Check the value."
            )
        regressors += _build_token_regressors(column, encoder, role, positive_token)
    return regressors + _build_derived_regressors(codec, config)


def _find_derived_column_keys(codec: TableCodec) -> dict[str, str]:
    """Return the input of each column that is computed from one feature."""
    keys_by_column = {}
    for name, transform in codec.transform_pipeline.transform_by_column.items():
        if transform.source_columns == [name] and len(transform.dependency_columns) == 1:
            [key] = transform.dependency_columns
            is_feature = key in codec.gaussianized_columns or key in codec.token_columns
            if is_feature and key not in codec.transform_pipeline.transform_by_column:
                keys_by_column[name] = key
    return keys_by_column


def _build_derived_regressors(codec: TableCodec, config: Config) -> list[Regressor]:
    """Return regressors for the columns that are computed from one feature, such as an age group from the age.

    They are functions of that feature, and are tabulated by decoding a row for each of its tokens or knots.
    """
    keys_by_column = _find_derived_column_keys(codec)
    if not keys_by_column:
        return []
    frequencies = [codec.column_encoders[name].token_frequencies for name in codec.token_columns]
    modal_tokens = np.array([np.argmax(token_frequencies) for token_frequencies in frequencies], int)
    declared_names = {split_column_expression(config.target or "", codec.table_schema.columns)[0], *config.covariates}
    regressors = []
    for key in dict.fromkeys(keys_by_column.values()):
        is_continuous = key in codec.gaussianized_columns
        column = (codec.gaussianized_columns if is_continuous else codec.token_columns).index(key)
        weights = _KNOT_WEIGHTS if is_continuous else np.array(frequencies[column])
        tokens = np.tile(modal_tokens, (len(weights), 1))
        values = np.zeros((len(weights), len(codec.gaussianized_columns)))
        if is_continuous:
            values[:, column] = KNOT_Z_SCORES
        if key in codec.token_columns:
            tokens[:, codec.token_columns.index(key)] = 0 if is_continuous else np.arange(len(weights))
        columns, _ = codec.reconstruct_columns(tokens, values, np.random.default_rng(0))
        for name in (name for name, column_key in keys_by_column.items() if column_key == key):
            role: AnalysisRole | None = "covariate" if name in declared_names else None
            for table in _tabulate_column(columns[name], weights):
                regressors.append(Regressor(column, is_continuous, table - weights @ table, role=role))
    return regressors


def _tabulate_column(column: ParsedColumn, weights: np.ndarray) -> list[np.ndarray]:
    """Return the standardized numbers of `column`, or its indicators, given the probability `weights` of its rows."""
    if len(column.distinct_numbers) > 2:
        numbers = column.to_numbers()
        is_number = ~np.isnan(numbers)
        table = np.zeros(len(numbers))
        for values in _build_polynomial_basis(numbers[is_number], weights[is_number])[:1]:
            table[is_number] = values
        return [table] if table.any() else []
    masses = np.bincount(column.value_indices, weights)
    indices = np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]
    # The indicator of a category that a single token has would duplicate that token's.
    tables = [column.value_indices == index for index in indices[1:MAX_CATEGORY_COUNT]]
    return [table.astype(float) for table in tables if 1 < table.sum() < len(table) - 1]


def _resolve_feature_roles(codec: TableCodec, config: Config) -> dict[str, AnalysisRole]:
    """Return the role of each feature that represents a declared column."""
    if config.target is None:
        return {}
    schema = codec.table_schema
    declarations: list[tuple[str, str, AnalysisRole]] = [
        ("--covariates", name, "covariate") for name in config.covariates
    ]
    if config.time is not None:
        declarations.append(("--time", config.time, "time"))
    declarations.append(("--target", split_column_expression(config.target, schema.columns)[0], "outcome"))
    roles: dict[str, AnalysisRole] = {}
    for option_name, column_name, role in declarations:
        require_columns([column_name], list(schema.columns), option_name)
        if column_name in codec.unmodeled_column_types:
            raise ScoehrError(f"{option_name} names the column {column_name!r}, which is withheld and not modeled.")
        column_type = schema.columns[column_name]
        if role == "time" and not is_numeric_type(schema.modeled_columns[column_name]):
            raise ScoehrError(
                f"--time {column_name!r} must be a numeric column of durations, such as days to the event or to "
                f"censoring, but its kind is {column_type.kind!r}."
            )
        if isinstance(column_type, CodeListType):
            raise ScoehrError(f"{option_name} names the column {column_name!r}, which is a code list.")
        transform = codec.transform_pipeline.transform_by_column.get(column_name)
        # A covariate that a formula computes from one feature has regressors from `_build_derived_regressors`.
        has_regressors = isinstance(transform, ExpressionTransform) and column_name in _find_derived_column_keys(codec)
        if role != "covariate" or not has_regressors:
            roles |= dict.fromkeys(_list_determining_features(codec, column_name), role)
    return roles


def _list_determining_features(codec: TableCodec, column_name: str) -> list[str]:
    """Return the generated features of a column, or those of the columns from which it is computed."""
    pipeline = codec.transform_pipeline
    transform = pipeline.transform_by_column.get(column_name)
    if isinstance(transform, FormulaTransform | ExpressionTransform):  # Its own feature marks only missing values.
        return [name for source in transform.dependency_columns for name in _list_input_features(codec, source)]
    descriptions = pipeline.describe_features(codec.table_schema.modeled_columns)
    names = [name for name, (source_name, _) in descriptions.items() if source_name == column_name]
    names = [codec.dependent_columns[name][0] if name in codec.dependent_columns else name for name in names]
    if transform and transform.encodes_code_set:  # The other features are the flags of the whole list.
        return names[:1]
    if names or transform is None:
        return names
    return [name for source in transform.dependency_columns for name in _list_determining_features(codec, source)]


def _list_input_features(codec: TableCodec, column_name: str) -> list[str]:
    """Return the features through which an input of a formula determines its result. For a date, those are offsets."""
    names = _list_determining_features(codec, column_name)
    if not isinstance(codec.table_schema.columns[column_name], DateType):
        return names
    transform = codec.transform_pipeline.transform_by_column.get(column_name)
    return [name for name in names if transform and transform.dependency_columns and name in codec.gaussianized_columns]


def _find_positive_token(encoder: ColumnEncoder, value: str | None) -> int | None:
    """Return the token of the outcome's `value`. Without a value, it is a true label or the larger of two numbers."""
    numbers = encoder.quantile_function.point_masses if encoder.quantile_function else []
    if encoder.output_head != "choice":
        return None
    if value is None:
        true_tokens = (token for token, label in enumerate(encoder.labels, len(numbers)) if is_true_label(label))
        return next(true_tokens, 1 if len(numbers) == 2 else None)
    if value in encoder.labels:
        return encoder.numeric_token_count + encoder.labels.index(value)
    with suppress(ValueError):
        is_match = match_distinct_values(np.empty(0), encoder.labels, [float(value)])
        return encoder.numeric_token_count + int(is_match.argmax()) if is_match.any() else numbers.index(float(value))
    for has_truth_value in (is_true_label, is_false_label):
        tokens = [token for token, label in enumerate(encoder.labels, len(numbers)) if has_truth_value(label)]
        if has_truth_value(value) and tokens:
            return tokens[0]
    return None


def _build_continuous_regressors(column: int, encoder: ColumnEncoder) -> Iterator[Regressor]:
    assert encoder.quantile_function
    numbers = encoder.quantile_function.compute_inverse_cdf(ndtr(KNOT_Z_SCORES))
    for is_quadratic, values in enumerate(_build_polynomial_basis(numbers, _KNOT_WEIGHTS)):
        yield Regressor(column, True, values, bool(is_quadratic))


def _build_token_regressors(
    column: int, encoder: ColumnEncoder, role: AnalysisRole | None, positive_token: int | None
) -> Iterator[Regressor]:
    frequencies = np.array(encoder.token_frequencies)
    if positive_token is not None:
        yield _build_indicator(column, encoder, positive_token, role)
        role = None
        if len(frequencies) == 2:
            return
    numeric_count = encoder.numeric_token_count
    category_tokens = np.array([token for token in range(len(frequencies)) if token != positive_token], int)
    if encoder.quantile_function and numeric_count > 2:
        edges = np.array([0, *encoder.bin_edges, 1])
        offsets = (np.arange(_POINTS_PER_BIN) + 0.5) / _POINTS_PER_BIN
        quantiles = edges[:-1, None] + np.diff(edges)[:, None] * offsets
        numbers = encoder.quantile_function.compute_inverse_cdf(quantiles.ravel()).reshape(quantiles.shape).mean(1)
        for is_quadratic, values in enumerate(_build_polynomial_basis(numbers, frequencies[:numeric_count])):
            yield Regressor(column, False, np.pad(values, (0, len(encoder.labels))), bool(is_quadratic), role)
        category_tokens = category_tokens[category_tokens >= numeric_count]
    elif len(frequencies) == 2:
        category_tokens = np.array([frequencies.argmin()])
    for token in category_tokens[np.argsort(-frequencies[category_tokens], kind="stable")][:MAX_CATEGORY_COUNT]:
        # An analysis excludes the rows that lack a value, and the indicator of a continuous column marks only those.
        is_missing = token >= numeric_count and is_missing_label(encoder.labels[token - numeric_count])
        is_analyzed = encoder.output_head == "choice" and (not is_missing or len(frequencies) == 2)
        yield _build_indicator(column, encoder, token, role if is_analyzed else None)


def _build_indicator(column: int, encoder: ColumnEncoder, token: int, role: AnalysisRole | None) -> Regressor:
    values = (np.arange(len(encoder.token_frequencies)) == token).astype(float)
    return Regressor(column, False, values, role=role)


def _build_polynomial_basis(numbers: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Return the standardized `numbers` and their orthogonalized square, omitting either one if it is constant."""
    weights = weights / weights.sum()
    linear = _standardize_values(numbers, weights)
    if linear is None:
        return []
    quadratic = _standardize_values(linear**2 - linear * (weights @ linear**3), weights)
    return [linear] if quadratic is None else [linear, quadratic]


def _standardize_values(values: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """Return `values` winsorized, with mean 0 and variance 1 under `weights`, or None if they are constant."""
    values = values / (np.abs(values).max() or 1)
    for bound in (np.inf, MAX_STANDARDIZED_VALUE):
        values = values.clip(-bound, bound)
        values = values - weights @ values
        deviation = np.sqrt(weights @ values**2)
        if deviation < 1e-9:
            return None
        values = values / deviation
    return values
