"""The disclosure checklist: how the synthetic table treats identifiers, dates, ages, locations and rare categories.

Every finding comes from the synthetic table itself, and none from the generator's configuration.
"""

import re
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.missing_values import is_placeholder_label
from scoehr.common.parsed_column import RARE_LABEL, Label
from scoehr.metrics.data.blocks import BlockAggregates, BlockAggregator, RowBlock
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.encoded_table import EncodedTable, MetricColumn, canonicalize_label
from scoehr.schema.column_types import CategoryType, CodeListType, CodeType, DateType, PseudonymType
from scoehr.schema.column_types.pseudonym import is_pseudonym_label
from scoehr.schema.constraints.formulas.evaluation import read_column_texts
from scoehr.schema.parsed_table import ParsedTable
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.infer import infer_schema

MAX_DISCLOSABLE_AGE_YEARS = 89
"""The limit of the HIPAA Safe Harbor method. Older ages must be top-coded."""
MIN_BIRTH_LEAD_YEARS = 15
"""A date column whose median precedes another's by this much is listed as birth dates."""
_SECONDS_PER_YEAR = 365.25 * 86_400
_NAME_COLUMN_TYPES = ("text", "pseudonym")
_AGE_TOPIC = "Ages over 89"

# These patterns are matched against a column's name, in lower case and with its words joined by spaces.
_BIRTH_COLUMN_PATTERN = (
    r"\b(dob|yob|born|brthdtc?|birth ?(date|day|year|time|dt|yr)|(date|year) ?of ?birth)\b"
    r"|\b(d|dt|date|y|yr|year) birth\b"
)
_BIRTH_DATE_COLUMN_PATTERN = r"birth|brth|geb|naiss|nac|nasc"
"""Applies only to date columns, so that `birth_weight` does not match."""
_AGE_COLUMN_PATTERN = r"\bage(s|group|band)?\b"
_POSTCODE_COLUMN_PATTERN = (
    r"\b(zip|zip ?code|post ?code|postal|county|fips|tract|lsoa|city|town|latitude|longitude|lat|lon|lng|plz)\d*\b"
)
_SITE_COLUMN_PATTERN = (
    r"\b(site|facility|clinic|cent(er|re)|ward|dept?|department|care ?unit|location|practice|provider)\b"
    r"|\bhospital( (id|name|code))$|^hospital$|\bdata access group\b"
)

# These patterns are matched against a category column's labels.
_POSTCODE_VALUE_PATTERN = r"^(\d{5}-\d{4}|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d|\d{4} ?[A-Z]{2})$"
_SITE_VALUE_PATTERN = (
    r"(?i)\b(hospital|h[oô]pital|clinic|cl[ií]nica|klinik(um)?|infirmary|medical cent(er|re)|ward|site)\b"
)

type _SensitiveLabels = dict[str, tuple[CategoryType, set[Label]]]
"""For each column, the type that parses it and the labels that must not occur in the synthetic table."""

type _Treatment = tuple[str, bool]
"""A description of how the synthetic table treats a column, and whether that needs a reviewer's decision."""


def _matches_column_name(pattern: str, column_name: str) -> bool:
    return bool(re.search(pattern, normalize_column_name(column_name).replace("_", " ")))


def _find_age_column_indices(table: EncodedTable) -> list[int]:
    return [
        column_index
        for column_index, column in enumerate(table.columns)
        if _matches_column_name(_AGE_COLUMN_PATTERN, column.name) and column.type_name != "date"
    ]


def _count_ages_above_limit(column_indices: list[int], block: RowBlock) -> np.ndarray:
    """Count each age column's rows over 89 and over 90, shape (column_count, 2). Top-coding leaves none over 90."""
    table = block.encoded_table
    thresholds = MAX_DISCLOSABLE_AGE_YEARS + np.array([1, 1.01])
    counts = np.zeros((len(column_indices), 2), int)
    for output_index, column_index in enumerate(column_indices):
        scaler = table.columns[column_index].scaler
        if scaler:
            is_above_threshold = table.scaled_values[column_index][:, None] >= scaler.scale_values(thresholds)
            counts[output_index] = is_above_threshold.sum(axis=0)
    return counts


def _collect_distinct_categories(column_type: CategoryType, column: pa.ChunkedArray) -> set[Label]:
    """Return the canonical non-empty labels in `column`, or the individual codes of a code list."""
    parsed = column_type.parse_column(column)
    present_labels = (parsed.distinct_labels[index] for index in np.unique(parsed.value_indices))
    labels = [label for label in present_labels if label]
    if isinstance(column_type, CodeListType):
        return {code for label in labels for code in column_type.split_codes(label)}
    return {canonicalize_label(label) for label in labels}


def _find_rare_categories(context: EvaluationContext) -> _SensitiveLabels:
    """Return the categories of fewer than k real patients. Other metrics pool them, so cannot detect their leakage."""
    rare_categories: _SensitiveLabels = {}
    columns_by_name = {column.name: column for column in context.train.columns}
    encoders_by_name = {encoder.column_name: encoder for encoder in context.encoder.multi_hot_encoders}
    for name, column_type in context.schema.columns.items():
        if not isinstance(column_type, CategoryType) or column_type.kind == "flag":
            continue
        labels = list(_collect_distinct_categories(column_type, context.train_table[name]))
        if name in encoders_by_name:
            rare_labels = set(labels) & encoders_by_name[name].rare_codes
            parent_labels = CodeType().get_parent_labels(labels)
        else:
            rare_labels = set(labels) - set(columns_by_name[name].code_by_label)
            parent_labels = column_type.get_parent_labels(labels)
        # A parent code can be rare itself, and still occur legitimately as the generalization of many rarer codes.
        rare_labels -= {parent for label, parent in zip(labels, parent_labels, strict=True) if parent != label}
        if rare_labels:
            rare_categories[name] = (column_type, rare_labels)
    return rare_categories


def _find_columns_with_categories(sensitive_labels: _SensitiveLabels, block: RowBlock) -> list[str]:
    return [
        name
        for name, (column_type, labels) in sensitive_labels.items()
        if labels & _collect_distinct_categories(column_type, block.table[name])
    ]


def _find_columns_with_rare_categories(rare_labels: _SensitiveLabels, schema: Schema, block: RowBlock) -> list[str]:
    """Return the columns with one of `rare_labels`, other than in a cell that only joins its own row's cells."""
    column_names = _find_columns_with_categories(rare_labels, block)
    column_types = schema.modeled_columns
    for name, constraint in schema.concatenations.items():
        if name in column_names:
            columns = {part: column_types[part].parse_column(block.table[part]) for part in constraint.column_names}
            table = ParsedTable(columns, column_types)
            is_own_value = read_column_texts(table, name) != constraint.compute_results(table)
            column_type, labels = rare_labels[name]
            if not labels & _collect_distinct_categories(column_type, block.table[name].filter(is_own_value)):
                column_names.remove(name)
    return column_names


def _collect_real_names(context: EvaluationContext) -> _SensitiveLabels:
    """Return the labels of each pseudonym column that are not pseudonyms."""
    real_names: _SensitiveLabels = {}
    for name, column_type in context.schema.columns.items():
        if isinstance(column_type, PseudonymType):
            labels = _collect_distinct_categories(CategoryType(), context.train_table[name])
            real_names[name] = (CategoryType(), {label for label in labels if _is_real_name(label, name)})
    return real_names


def _is_real_name(label: Label, column_name: str) -> bool:
    return not (is_placeholder_label(label) or label == RARE_LABEL or is_pseudonym_label(str(label), column_name))


def build_checklist_aggregators(context: EvaluationContext) -> dict[str, BlockAggregator]:
    """Return aggregators that search for ages over 89, and for the rare categories and real names in `context`."""
    return {
        "ages_above_limit": partial(_count_ages_above_limit, _find_age_column_indices(context.train)),
        "rare_category_columns": partial(
            _find_columns_with_rare_categories, _find_rare_categories(context), context.schema
        ),
        "real_name_columns": partial(_find_columns_with_categories, _collect_real_names(context)),
    }


def _find_birth_date_columns(context: EvaluationContext) -> set[str]:
    """Return the date columns that are named like birth dates, or precede another by `MIN_BIRTH_LEAD_YEARS`."""
    median_years = {}
    for column in context.train.columns:
        if column.scaler and column.seconds_per_unit:
            median = column.scaler.minimum + column.scaler.scaled_median * column.scaler.value_range
            median_years[column.name] = median * column.seconds_per_unit / _SECONDS_PER_YEAR
    latest_year = max(median_years.values(), default=0)
    return {
        name
        for name, year in median_years.items()
        if _matches_column_name(_BIRTH_DATE_COLUMN_PATTERN, name) or year < latest_year - MIN_BIRTH_LEAD_YEARS
    }


def _find_columns_by_label_pattern(context: EvaluationContext, pattern: str) -> set[str]:
    """Return the category columns in which most labels match `pattern`."""
    column_names = set()
    for column in context.train.columns:
        if column.type_name == "category":
            match_count = sum(bool(re.search(pattern, label or "")) for label in column.categories)
            if 2 * match_count > len(column.categories):
                column_names.add(column.name)
    return column_names


def _find_overridden_name_columns(context: EvaluationContext, category_names: list[str]) -> set[str]:
    """Return the category columns that would be withheld or pseudonymized if the user had not set their type."""
    overridden_names = [name for name in category_names if context.schema.columns[name].why is None]
    if not overridden_names:
        return set()
    empty_schema = Schema(patient_key=None, find_rules=False, visits=False)
    try:
        inferred_schema = infer_schema(context.train_table.select(overridden_names), empty_schema)
    except ScoehrError:  # The type was set because it cannot be inferred, as for an ambiguous date.
        return set()
    return {name for name, column_type in inferred_schema.columns.items() if column_type.kind in _NAME_COLUMN_TYPES}


def _group_columns_by_topic(
    context: EvaluationContext, type_names: dict[str, str], age_names: list[str]
) -> dict[str, list[str]]:
    """Return each topic's columns, recognized by type, name or labels. A column can be in several topics."""
    names = list(dict.fromkeys([*type_names, *context.absent_column_names]))
    birth_date_names = _find_birth_date_columns(context)
    birth_names = [
        name for name in names if _matches_column_name(_BIRTH_COLUMN_PATTERN, name) or name in birth_date_names
    ]
    category_names = [name for name in names if type_names.get(name) == "category"]
    overridden_names = _find_overridden_name_columns(context, category_names)
    postcode_names = _find_columns_by_label_pattern(context, _POSTCODE_VALUE_PATTERN)
    postcode_names |= {name for name in names if _matches_column_name(_POSTCODE_COLUMN_PATTERN, name)}
    site_names = _find_columns_by_label_pattern(context, _SITE_VALUE_PATTERN)
    site_names |= {
        name
        for name in names
        if _matches_column_name(_SITE_COLUMN_PATTERN, name) and type_names.get(name) not in ("flag", "continuous")
    }
    return {
        "Identifiers": [name for name in names if type_names.get(name) == "identifier"],
        "Names, contact details and free text": [
            name for name in names if type_names.get(name) in _NAME_COLUMN_TYPES or name in overridden_names
        ],
        "Dates": [name for name in names if type_names.get(name) == "date" and name not in birth_names],
        "Birth dates": birth_names,
        _AGE_TOPIC: age_names,
        "Postcodes and places": [name for name in names if name in postcode_names],
        "Sites": [name for name in names if name in site_names],
    }


def _describe_age_treatment(column: MetricColumn, counts_above_limit: np.ndarray) -> _Treatment:
    if not column.scaler:
        lower_bounds = [int(age) for label in column.categories for age in re.findall(r"^\D?(\d+)", label or "")]
        if any(lower_bound > MAX_DISCLOSABLE_AGE_YEARS + 1 for lower_bound in lower_bounds):
            return "generated in bands, which tell ages over 89 apart", True
        return "generated in bands", False
    count_over_89, count_over_90 = counts_above_limit
    if count_over_90:
        return "generated, with ages over 89 told apart; cap the column at 90 if your policy asks for that", True
    if count_over_89:
        return "generated; no synthetic age is over 90", False
    return "generated; no synthetic age is over 89", False


def _build_finding(column_names: list[str], description: str, needs_attention: bool) -> dict[str, Any]:
    return {"columns": column_names, "treatment": description, "attention": needs_attention}


def build_privacy_checklist(
    context: EvaluationContext, aggregates: BlockAggregates, is_reused_by_column: dict[str, bool] | None
) -> list[dict[str, Any]]:
    """Return each topic's columns, grouped by treatment. `attention` marks a finding that needs a reviewer's decision.

    Args:
        context: The real tables.
        aggregates: The results of `build_checklist_aggregators`.
        is_reused_by_column: For each withheld column, whether the synthetic table has the value of any tested training
            patient. None if that was not tested.
    """
    type_names: dict[str, str] = {name: column_type.kind for name, column_type in context.schema.columns.items()}
    age_columns = [context.train.columns[column_index] for column_index in _find_age_column_indices(context.train)]
    age_treatments = {
        column.name: _describe_age_treatment(column, counts)
        for column, counts in zip(age_columns, aggregates["ages_above_limit"], strict=True)
    }

    def describe_treatment(name: str) -> _Treatment:
        if name in context.absent_column_names:
            return "left out of the synthetic table", False
        if name in context.schema.unmodeled_columns:
            if is_reused_by_column is None or name not in is_reused_by_column:
                return "present, and not compared with the real values", True
            if is_reused_by_column[name]:
                return "holds values that real patients have", True
            return "holds no value of any training patient tested", False
        if type_names[name] == "pseudonym":
            if name in aggregates["real_name_columns"]:
                return "holds real names", True
            return "pseudonymized names: each is replaced by a neutral label", False
        column_type = context.schema.columns[name]
        if isinstance(column_type, DateType):
            if column_type.precision:
                return (
                    f"generated on the real calendar, to the {column_type.precision}",
                    column_type.precision != "year",
                )
            return "generated on the real calendar: neither shifted nor truncated to the year", True
        return age_treatments.get(name) or ("generated with the real values, not coarsened", True)

    names_by_topic = _group_columns_by_topic(context, type_names, list(age_treatments))
    checklist: list[dict[str, Any]] = []
    for topic, column_names in names_by_topic.items():
        names_by_treatment: dict[_Treatment, list[str]] = {}
        for name in column_names:
            names_by_treatment.setdefault(describe_treatment(name), []).append(name)
        findings = [_build_finding(names, *treatment) for treatment, names in names_by_treatment.items()]
        if topic == _AGE_TOPIC:
            empty_text = "No column is named like an age"
        else:
            empty_text = "None recognized by kind, values or name"
        checklist.append({"topic": topic, "findings": findings, "empty_text": empty_text})

    # Binary columns are omitted: two labels cannot name many locations or people, and wide tables have hundreds.
    listed_names = {name for column_names in names_by_topic.values() for name in column_names}
    category_counts = {column.name: len(column.categories) for column in context.train.columns}
    unlisted_names = [
        name
        for name, type_name in type_names.items()
        if type_name == "category" and name not in listed_names and category_counts[name] > 2
    ]
    if unlisted_names:
        description = "generated with the real labels; check that none names a person, a place or a site"
        finding = _build_finding(unlisted_names, description, needs_attention=False)
        checklist.append({"topic": "Other categories", "findings": [finding]})

    leaking_names = sorted(set(aggregates["rare_category_columns"]))
    description = f"holds levels that fewer than {context.min_patient_count} real patients have"
    rare_findings = [_build_finding(leaking_names, description, needs_attention=True)] if leaking_names else []
    checklist.append({"topic": "Rare levels", "findings": rare_findings, "empty_text": "None found"})
    return checklist
