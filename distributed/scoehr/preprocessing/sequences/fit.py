"""Fit the codec of a table of ordered visits, and encode each visit together with its history."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from scoehr.common.missing_values import is_missing_label
from scoehr.common.parsed_column import ParsedColumn
from scoehr.preprocessing.codec import TableCodec
from scoehr.preprocessing.column_encoder import ColumnEncoder
from scoehr.preprocessing.fit import fit_codec
from scoehr.preprocessing.sequence_statistics import HAS_NEXT_VISIT_COLUMN, SequenceStatistics, VisitDateStatistics
from scoehr.preprocessing.sequences.determined_values import (
    find_strictly_increasing_columns,
    has_only_terminal_endings,
    parse_first_values,
    sanitize_determined_values,
)
from scoehr.preprocessing.sequences.history_features import (
    ArrayDict,
    compute_next_history,
    create_empty_history,
    select_array_rows,
)
from scoehr.preprocessing.sequences.lengths import group_visit_numbers
from scoehr.preprocessing.transforms import FitContext
from scoehr.preprocessing.transforms.increment import VisitFitContext
from scoehr.privacy.disclosure_control import ColumnBounds
from scoehr.schema.column_types.annotated import get_missing_predicate
from scoehr.schema.parsed_table import SECONDS_PER_DAY, match_distinct_values
from scoehr.schema.patient_groups import count_distinct_patients
from scoehr.schema.table_schema import Schema
from scoehr.schema.visit_order import VisitOrdering
from scoehr.schema.visit_spec import VisitSpec
from scoehr.schema_inference.visits.patient_level_columns import find_nullable_static_columns


def fit_sequence_codec(
    schema: Schema,
    context: FitContext,
    ordering: VisitOrdering,
    rng: np.random.Generator,
    is_planned: bool = False,
    continuous_columns: Collection[str] = (),
) -> tuple[TableCodec, ArrayDict, dict[str, float]]:
    """Fit the codec of a model that generates visit sequences.

    Args:
        schema: The complete schema, which must have `visits`.
        context: The rows of `ordering`, in its order.
        ordering: The sequence and the visit index of each row. In a child table, a person may have several sequences.
        rng: The generator for imputing unknown tokens.
        is_planned: Whether the length of each sequence is given, so that no token marks its end.
        continuous_columns: Numeric columns that are Gaussianized even if they have few values.

    Returns:
        The codec, the encoded rows with their history features, and the fraction of each column's cells that
        disclosure control modified.
    """
    assert schema.visits
    visit_spec = sanitize_determined_values(_sanitize_visit_spec(schema.visits, context), context, ordering)
    row_count = len(context.table)
    # The rows of all second visits, then of all third visits, and so on. The row before each is its previous visit.
    later_visit_rows = group_rows_by_visit(ordering.visit_indices)[1:]
    next_visit_bounds = visit_spec.compute_next_visit_bounds(context.table)
    previous_visit_bounds = {name: np.full(row_count, np.nan) for name in next_visit_bounds}
    for name, bounds in previous_visit_bounds.items():
        for row_indices in later_visit_rows:
            bounds[row_indices] = np.fmax(bounds[row_indices - 1], next_visit_bounds[name][row_indices - 1])
    table = replace(context.table, previous_visit_bounds=previous_visit_bounds)
    context = VisitFitContext(table, context.patient_ids, context.arrow_schema, context.privacy_config, visit_spec)

    codec, features, modified_fractions = fit_codec(schema.model_copy(update={"visits": visit_spec}), context)
    features[HAS_NEXT_VISIT_COLUMN] = ParsedColumn(np.empty(0), ("no", "yes"), ordering.has_next_visit.astype(np.uint8))
    next_visit_fraction = ordering.has_next_visit.mean()
    next_visit_encoder = ColumnEncoder(
        output_head="choice",
        labels=["no", "yes"],
        quantile_function=None,
        bin_edges=[],
        token_frequencies=[1 - next_visit_fraction, next_visit_fraction],
    )
    if is_planned:
        next_visit_encoder = next_visit_encoder.model_copy(update={"labels": ["yes"], "token_frequencies": [1.0]})
    continuous_encoders = {
        name: encoder.merge_numeric_bins()
        for name, encoder in codec.column_encoders.items()
        if name in continuous_columns and encoder.quantile_function
    }
    codec = codec.model_copy(
        update={
            "column_encoders": codec.column_encoders
            | continuous_encoders
            | {HAS_NEXT_VISIT_COLUMN: next_visit_encoder},
            "column_bounds": codec.column_bounds
            | _widen_terminal_date_bounds(codec, visit_spec)
            | _widen_continued_bounds(codec, visit_spec),
        }
    )
    arrays = codec.encode_features(features, np.arange(row_count), rng)
    date_statistics = _compute_date_statistics(visit_spec, context, next_visit_bounds)
    statistics = _compute_sequence_statistics(codec, visit_spec, context, ordering, arrays["tokens"], date_statistics)
    if is_planned:
        statistics = statistics.model_copy(update={"visit_group_starts": []})
    codec = codec.model_copy(update={"sequence_statistics": statistics})

    history = create_empty_history(codec, row_count, arrays["tokens"].dtype)
    for row_indices in later_visit_rows:
        next_history = compute_next_history(
            codec,
            select_array_rows(history, row_indices - 1),
            select_array_rows(arrays, row_indices - 1),
            select_array_rows(previous_visit_bounds, row_indices),
        )
        for key, array in next_history.items():
            history[key][row_indices] = array
    return codec, arrays | history, modified_fractions


def group_rows_by_visit(visit_indices: np.ndarray) -> list[np.ndarray]:
    """Return the ascending row indices of all first visits, of all second visits, and so on, given `visit_indices`."""
    return np.split(visit_indices.argsort(kind="stable"), np.bincount(visit_indices).cumsum()[:-1])


def _compute_date_statistics(
    visit_spec: VisitSpec, context: FitContext, next_visit_bounds: ArrayDict
) -> VisitDateStatistics | None:
    """Return the mean and standard deviation of the visit dates in whole days, or None if too few have a date."""
    date_column = visit_spec.get_date_column(context.table)
    if not date_column or not context.has_minimum_support(~np.isnan(next_visit_bounds[date_column])):
        return None
    mean_days = round(np.nanmean(next_visit_bounds[date_column]) / SECONDS_PER_DAY)
    std_days = max(round(np.nanstd(next_visit_bounds[date_column]) / SECONDS_PER_DAY), 1)
    return VisitDateStatistics(
        column=date_column, mean_seconds=mean_days * SECONDS_PER_DAY, std_seconds=std_days * SECONDS_PER_DAY
    )


def _compute_sequence_statistics(
    codec: TableCodec,
    visit_spec: VisitSpec,
    context: FitContext,
    ordering: VisitOrdering,
    tokens: np.ndarray,
    date_statistics: VisitDateStatistics | None,
) -> SequenceStatistics:
    k = context.min_patient_count
    event_column_indices = _find_event_column_indices(codec, visit_spec)
    event_width = len(event_column_indices)
    events = tokens[:, event_column_indices]
    previous_events = np.where(ordering.visit_indices[:, None] > 0, np.roll(events, 1, 0), -1)
    transitions = _find_frequent_token_rows(np.hstack([previous_events, events]), ordering.patient_indices, k)
    is_last_visit = ~ordering.has_next_visit
    final_events = _find_frequent_token_rows(events[is_last_visit], ordering.patient_indices[is_last_visit], k)
    return SequenceStatistics(
        max_visit_count=int(ordering.visit_indices.max()) + 1,
        date_statistics=date_statistics,
        event_column_indices=event_column_indices if transitions else [],
        allowed_transitions=[(transition[:event_width], transition[event_width:]) for transition in transitions],
        allowed_final_events=final_events,
        visit_group_starts=group_visit_numbers(ordering.visit_counts, context.privacy_config.k),
        nullable_static_columns=find_nullable_static_columns(
            context.table, ordering.patient_indices, _list_copyable_columns(codec, visit_spec)
        ),
        replace_incomplete_sequences=True,
        first_values=parse_first_values(visit_spec, context.table),
        strictly_increasing_columns=find_strictly_increasing_columns(visit_spec, context.table),
        requires_terminal_visit=has_only_terminal_endings(visit_spec, context.table, ordering),
    )


def _widen_terminal_date_bounds(codec: TableCodec, visit_spec: VisitSpec) -> dict[str, ColumnBounds]:
    """Return bounds for each date that ends a sequence, such as a death, that include the bounds of its anchor.

    Few rows have such a date, so its own bounds are narrower. A visit outside them would be resampled as a survivor's.
    The anchor's bounds are protected, so the wider ones disclose nothing more.
    """
    transforms = codec.transform_pipeline.transform_by_column
    resolutions = {
        name: seconds for name, transform in transforms.items() if (seconds := transform.get_resolution_seconds())
    }
    widened_bounds = {}
    for name in visit_spec.last:
        if name not in resolutions:
            continue
        anchor = next((column for column in transforms[name].dependency_columns if column in resolutions), None)
        if anchor is None:
            continue
        bounds = codec.column_bounds[name]
        anchor_bounds = codec.column_bounds[anchor]
        scale = resolutions[anchor] / resolutions[name]
        update = {}
        if bounds.lower_bound is not None and anchor_bounds.lower_bound is not None:
            update["lower_bound"] = min(bounds.lower_bound, float(np.floor(anchor_bounds.lower_bound * scale)))
        if bounds.upper_bound is not None and anchor_bounds.upper_bound is not None:
            update["upper_bound"] = max(bounds.upper_bound, float(np.ceil(anchor_bounds.upper_bound * scale)))
        widened_bounds[name] = bounds.model_copy(update=update)
    return widened_bounds


def _widen_continued_bounds(codec: TableCodec, visit_spec: VisitSpec) -> dict[str, ColumnBounds]:
    """Return upper bounds that let each continuing column take any value of its source, whose bound is protected."""
    widened_bounds = {}
    for name, continuation in visit_spec.continues.items():
        bounds = codec.column_bounds.get(name)
        source_bounds = codec.column_bounds.get(continuation.previous)
        if bounds and source_bounds and bounds.upper_bound is not None and source_bounds.upper_bound is not None:
            upper_bound = max(bounds.upper_bound, source_bounds.upper_bound + continuation.plus)
            widened_bounds[name] = bounds.model_copy(update={"upper_bound": upper_bound})
    return widened_bounds


def _sanitize_visit_spec(visit_spec: VisitSpec, context: FitContext) -> VisitSpec:
    """Return `visit_spec` without the terminal values that fewer than k patients have, which are suppressed anyway."""
    terminal_values = {
        name: values if values == "filled" else [value for value in values if context.is_common_value(name, value)]
        for name, values in visit_spec.last.items()
    }
    return visit_spec.model_copy(update={"last": {name: values for name, values in terminal_values.items() if values}})


def _list_copyable_columns(codec: TableCodec, visit_spec: VisitSpec) -> list[str]:
    """Return the columns that `visit_spec` does not constrain and that no constraint computes from other columns."""
    transforms = codec.transform_pipeline.transform_by_column
    constrained_columns = set(visit_spec.column_names)
    return [
        name
        for name in codec.table_schema.modeled_columns
        if name not in constrained_columns and (name not in transforms or transforms[name].supports_value_copy)
    ]


def _find_event_column_indices(codec: TableCodec, visit_spec: VisitSpec) -> list[int]:
    """Return the indices of the token columns that are event columns, or determine one through lookups."""
    pipeline = codec.transform_pipeline
    root_columns = {pipeline.find_root_key_column(name) for name in visit_spec.event}
    root_columns -= pipeline.transform_by_column.keys()
    return [index for index, name in enumerate(codec.token_columns) if name in root_columns]


def _find_frequent_token_rows(tokens: np.ndarray, patient_indices: np.ndarray, k: int) -> list[list[int]]:
    """Return the distinct rows of `tokens`, shape (row_count, column_count), that at least `k` patients have."""
    if not tokens.size:
        return []
    distinct_rows, value_indices = np.unique(tokens, axis=0, return_inverse=True)
    patient_counts = count_distinct_patients(value_indices, patient_indices, len(distinct_rows))
    return distinct_rows[patient_counts >= k].tolist()


def find_terminal_tokens(codec: TableCodec) -> list[tuple[int, int]]:
    """Return the token column index and the token of each value of `codec` after which no visit follows."""
    assert codec.table_schema.visits
    terminal_tokens = []
    for name, values in codec.table_schema.visits.last.items():
        if name not in codec.token_columns:
            continue
        encoder = codec.column_encoders[name]
        if values == "filled":
            is_missing = get_missing_predicate(codec.table_schema.modeled_columns[name])
            is_terminal = np.array([not (is_missing_label(label) or is_missing(label)) for label in encoder.labels])
        else:
            is_terminal = match_distinct_values(np.empty(0), encoder.labels, values)
        tokens = encoder.numeric_token_count + np.flatnonzero(is_terminal)
        terminal_tokens += [(codec.token_columns.index(name), token) for token in tokens.tolist()]
    return terminal_tokens
