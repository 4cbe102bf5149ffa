"""`scoehr inspect`: print the inferred schema of a table or a database."""

import shutil
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

from typer import Option

from scoehr.cli import options

if TYPE_CHECKING:
    from scoehr.workflows.inspect import TableInspection
    from scoehr.workflows.inspect_database import DatabaseInspection

_TREATMENT_BY_TYPE_NAME = {"identifier": "fresh", "text": "withheld"}
"""Shown instead of a percentage for the column types that are not modeled."""
_MIN_DISPLAYED_FRACTION = 0.001


def run_inspect_command(
    data: options.DatabaseArgument,
    out: Annotated[
        str | None, Option(metavar="FILE", description="Write the schema, to edit and pass to --schema.")
    ] = None,
    schema: options.SchemaFileOption = None,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Show each column's kind, the reason for it, and the proportion of its cells that protection will change."""
    from scoehr.common.storage import check_output_path, stage_output
    from scoehr.io.database import is_database
    from scoehr.io.loading import ReadOptions
    from scoehr.workflows.inspect import inspect_table
    from scoehr.workflows.inspect_database import inspect_database

    if out:
        check_output_path(out, overwrite)
    read_options = ReadOptions(encoding, sheet)
    inspection: TableInspection | DatabaseInspection
    if is_database(data, read_options):
        inspection = inspect_database(data, schema, read_options)
        _print_database(inspection)
    else:
        inspection = inspect_table(data[0], schema, read_options)
        _print_table(inspection)
    if out:
        with stage_output(out, overwrite) as staging_path:
            staging_path.write_text(inspection.schema.to_yaml(exclude_none=True), encoding="utf-8")
        print(f"Wrote the schema to {out}.")


def _print_table(inspection: "TableInspection") -> None:
    column_count = len(inspection.schema.columns)
    print(f"{inspection.row_count:,} rows, {column_count:,} columns, {inspection.patient_description}.\n")
    print(_format_column_table(inspection), "", *_format_schema_summary(inspection), *inspection.notes, sep="\n")


def _print_database(inspection: "DatabaseInspection") -> None:
    from scoehr.report.text_table import format_text_table

    print(f"{len(inspection.table_rows):,} tables, {inspection.patient_description}.\n")
    print(format_text_table(("Table", "Rows", "Role"), inspection.table_rows, {"Rows"}, _get_max_width()), end="\n\n")
    print(format_text_table(("Key", "Role", "Why"), inspection.key_rows, (), _get_max_width()))
    if inspection.notes:
        print("", *inspection.notes, sep="\n")
    for name, table_inspection in inspection.tables.items():
        print(f"\nTable {name!r}: ", end="")
        _print_table(table_inspection)


def _get_max_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _format_column_table(inspection: "TableInspection") -> str:
    from scoehr.report.text_table import format_text_table

    rows = []
    for name, column_type in inspection.schema.columns.items():
        percentage = _format_percentage(inspection.modified_fractions.get(name))
        treatment = _TREATMENT_BY_TYPE_NAME.get(column_type.kind, percentage)
        rows.append((name or repr(name), column_type.kind, treatment, column_type.why or "stated in the schema"))
    return format_text_table(("Column", "Kind", "Changed", "Why"), rows, {"Changed"}, _get_max_width())


def _format_percentage(fraction: float | None) -> str:
    if fraction is None:
        return ""
    if fraction == 0:
        return "none"
    return "<0.1%" if fraction < _MIN_DISPLAYED_FRACTION else f"{fraction:.1%}"


def _format_schema_summary(inspection: "TableInspection") -> list[str]:
    schema = inspection.schema
    type_counts = Counter(column_type.kind for column_type in schema.columns.values())
    lines = ["Kinds: " + ", ".join(f"{count:,} {type_name}" for type_name, count in type_counts.most_common()) + "."]
    if inspection.low_confidence_columns:
        names = ", ".join(map(repr, inspection.low_confidence_columns))
        lines.append(f"Unsure of {names}. To correct a kind, edit the file from --out and pass --schema.")
    if schema.rules:
        constraint_lines = [f"  {constraint} ({constraint.why or 'stated'})" for constraint in schema.rules]
        lines += ["", "Rules that the output will keep:", *constraint_lines, ""]
    if schema.visits:
        lines += ["A patient's visits:", *(f"  {line}" for line in schema.visits.format_description_lines()), ""]
    return lines
