"""Entry points that scan a model or a synthetic table for protected values of the real table."""

from dataclasses import asdict, replace
from pathlib import Path

import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.config.privacy import PrivacyConfig
from scoehr.release.column_values import ColumnValues
from scoehr.release.documents import Document, decode_model
from scoehr.release.protected_values import ProtectedValues, collect_protected_values
from scoehr.release.value_search import Disclosure, ProtectedValueScanner
from scoehr.report.summary import DISCLOSURE_ADVICE, describe_disclosures
from scoehr.schema.column_types import IdentifierType
from scoehr.schema.table_schema import Schema, SchemaSource, load_schema


def build_protected_value_scanner(
    raw_table: pa.Table, schema: Schema, privacy: PrivacyConfig, stated_schema: SchemaSource = None
) -> ProtectedValueScanner:
    """Build a scanner for the protected values of a table.

    Args:
        raw_table: The table as loaded, before any column is dropped or relabeled.
        schema: The complete schema with which the model was trained.
        privacy: The privacy settings with which the model was trained.
        stated_schema: The schema that the user passed, if any.
    """
    declared_names = load_schema(stated_schema).columns
    return ProtectedValueScanner(collect_protected_values(raw_table, schema, privacy, declared_names))


def find_real_identifiers(protected_values: ProtectedValues, *synthetic_tables: pa.Table) -> list[Disclosure]:
    """Search any generator's output for distinctive values of the real identifier columns.

    It needs no holdout, so it also finds the identifiers of a generator that was trained on every patient.

    Args:
        protected_values: The protected values of the real table.
        *synthetic_tables: The tables to scan. Only their columns that are identifiers in the real table are read.
    """
    synthetic_names = {name for table in synthetic_tables for name in table.column_names}
    identifier_columns = {
        name: replace(column, cell_values=frozenset())
        for name, column in protected_values.columns.items()
        if isinstance(protected_values.schema.columns.get(name), IdentifierType) and name in synthetic_names
    }
    documents = (
        Document(
            "the synthetic table",
            {name: ColumnValues.from_column(table[name]) for name in identifier_columns if name in table.column_names},
        )
        for table in synthetic_tables
    )
    return ProtectedValueScanner(replace(protected_values, columns=identifier_columns)).find_disclosures(documents)


def check_model_disclosures(scanner: ProtectedValueScanner, model_directory: Path) -> None:
    """Check that a saved model stores no protected value.

    Args:
        scanner: The scanner for the table on which the model was trained.
        model_directory: The local directory of the saved model.

    Raises:
        ScoehrError: If a protected value is found. The message names the columns, and not the values.
    """
    disclosures = [asdict(disclosure) for disclosure in scanner.find_disclosures([decode_model(model_directory)])]
    if disclosures:
        raise ScoehrError(
            f"The model was not saved, because protected real values were found: {describe_disclosures(disclosures)}."
            f" {DISCLOSURE_ADVICE}"
        )
