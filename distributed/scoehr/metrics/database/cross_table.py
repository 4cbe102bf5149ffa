"""Compare what links the tables: the number of children of each row, and the correlations between tables."""

from dataclasses import replace
from typing import Any

import numpy as np

from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.data.matrices import build_feature_matrix
from scoehr.metrics.database.context import DatabaseContext, TableComparison
from scoehr.metrics.database.structure import compute_row_fraction
from scoehr.metrics.database.summary_table import get_count_feature_name, get_row_owner
from scoehr.metrics.fidelity import correlations, marginals
from scoehr.metrics.fidelity.distances import MomentSums
from scoehr.schema.patient_groups import count_patients

MAX_REPORTED_PAIR_COUNT = 10
MIN_Z_SCORE = 4.0
"""A pair counts as associated if its correlation in the holdout is this many standard errors from zero."""
_MAX_PAIRS_PER_FEATURE = 2


def list_summarized_tables(context: DatabaseContext) -> list[str]:
    """Return the root of `context`, and each other table that has children, training rows and rows of its own."""
    schema = context.schema
    parents = {get_row_owner(schema, str(schema.get_parent(name))) for name in context.child_tables}
    return [name for name in schema.patient_tables if name in parents and len(context.train.tables[name])]


def compare_child_counts(context: DatabaseContext) -> list[dict[str, Any]]:
    """Return, for each child table of `context`, the distribution of its rows per parent row."""
    entries = []
    for name in context.child_tables:
        parent = get_row_owner(context.schema, str(context.schema.get_parent(name)))
        if not len(context.train.tables[parent]):
            continue
        comparison = context.summarize_table(parent)
        column_names = [column.name for column in comparison.context.train.columns]
        column_index = column_names.index(get_count_feature_name(name))
        tables = {
            "synthetic": comparison.synthetic.encoded_table.select_columns([column_index]),
            "train": comparison.context.train.select_columns([column_index]),
            "holdout": comparison.context.holdout.select_columns([column_index]),
        }
        entry: dict[str, Any] = {"table": name, "parent": parent}
        for group, table in tables.items():
            counts = table.get_numbers(0)
            min_person_count = 1 if group == "synthetic" else context.min_person_count
            parent_count = count_patients(int((counts > 0).sum()), table.patient_ids[counts > 0])
            is_disclosable = len(counts) and not 0 < parent_count < min_person_count
            entry[group] = {
                "mean": counts.mean() if is_disclosable else None,
                "childless": compute_row_fraction(counts == 0, table.patient_ids, min_person_count),
            }
        count_context = replace(comparison.context, train=tables["train"], holdout=tables["holdout"])
        bin_counts = marginals.compute_block_bin_counts(
            replace(comparison.synthetic, encoded_table=tables["synthetic"])
        )
        histogram = marginals.build_histograms(count_context, bin_counts)[0].to_dict()
        entries.append(entry | {"histogram": histogram | {"name": f"{name} per row of {parent}"}})
    return entries


def _convert_to_ranks(table: EncodedTable) -> EncodedTable:
    """Replace each number by its rank among the real ones, so that outliers do not decide a correlation."""
    columns = list(table.columns)
    ranks = {}
    for index, values in table.scaled_values.items():
        scaler = columns[index].scaler
        assert scaler is not None
        ranks[index] = np.interp(values, scaler.quantile_knots, scaler.quantile_ranks).astype(np.float32)
        median_rank = np.float32(np.interp(scaler.scaled_median, scaler.quantile_knots, scaler.quantile_ranks))
        columns[index] = replace(columns[index], scaler=replace(scaler, scaled_median=float(median_rank)))
    return replace(table, columns=tuple(columns), scaled_values=ranks)


def compute_rank_moments(comparison: TableComparison) -> tuple[EvaluationContext, MomentSums]:
    """Return the real tables of `comparison` with ranks for numbers, and the moments of the synthetic ranks."""
    context = replace(
        comparison.context,
        train=_convert_to_ranks(comparison.context.train),
        holdout=_convert_to_ranks(comparison.context.holdout),
    )
    synthetic = _convert_to_ranks(comparison.synthetic.encoded_table)
    return context, MomentSums.from_matrix(build_feature_matrix(synthetic))


def compare_cross_table_correlations(table_name: str, comparison: TableComparison) -> dict[str, Any]:
    """Compare the rank correlations between columns of the summary of `table_name` that describe different tables.

    The holdout alone selects and weights the pairs, so the `slope` of synthetic on training correlations is 1 on
    average for new real patients, and 0 if children are assigned to parents at random.

    Returns:
        The `slope`, the number of `associations` behind it, and the `pairs` of `comparison` that differ most.
    """
    entry: dict[str, Any] = {"table": table_name, "associations": 0, "slope": None, "pairs": []}
    if min(len(comparison.context.holdout), len(comparison.synthetic.encoded_table)) < 2:
        return entry
    context, moments = compute_rank_moments(comparison)
    features, matrices = correlations.compute_correlation_matrices(context, moments)
    columns = context.train.columns
    source_tables = np.array(
        [comparison.source_tables[columns[feature.column_index].name] for feature in features], str
    )
    holdout_count = count_patients(len(context.holdout), context.holdout.patient_ids)
    is_associated = np.abs(matrices["holdout"]) * np.sqrt(holdout_count) >= MIN_Z_SCORE
    is_selected = np.triu(is_associated & (source_tables[:, None] != source_tables) & ~np.isnan(matrices["train"]))
    first_indices, second_indices = np.nonzero(is_selected)
    values = {group: matrix[is_selected] for group, matrix in matrices.items()}
    denominator = values["holdout"] @ values["train"]
    if denominator <= 0:
        return entry
    use_counts = np.zeros(len(features), int)
    pairs: dict[tuple[float, ...], dict[str, Any]] = {}  # by correlations, which equivalent features share
    for index in np.argsort(-np.abs(values["synthetic"] - values["train"]), kind="stable"):
        pair = [first_indices[index], second_indices[index]]
        if use_counts[pair].max() < _MAX_PAIRS_PER_FEATURE and len(pairs) < MAX_REPORTED_PAIR_COUNT:
            use_counts[pair] += 1
            names = [features[feature_index].format_name(columns) for feature_index in pair]
            rounded = {group: values[group][index].round(3) for group in values}
            pairs.setdefault(tuple(rounded.values()), {"names": names, **rounded})
    entry["pairs"] = list(pairs.values())
    return entry | {"associations": len(first_indices), "slope": values["holdout"] @ values["synthetic"] / denominator}
