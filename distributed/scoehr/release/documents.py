"""Decode output files into the strings, numbers and cells that a recipient could read."""

import base64
import json
import re
import zipfile
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scoehr.io import parquet
from scoehr.io.files import get_writable_suffix
from scoehr.io.loading import ReadOptions, load_table
from scoehr.release.column_values import ColumnValues
from scoehr.serialization.artifact import METADATA_FILENAME, WEIGHTS_FILENAME

_MAX_NUMBER_MAGNITUDE = 1e300
"""Excludes infinities, NaN and integers that overflow a float64."""
_SVG_DATA_URI_PREFIX = "data:image/svg+xml;base64,"
_TEXT_ATTRIBUTES = ("title", "alt", "name", "href")
_WORKBOOK_METADATA_PATTERN = r"docProps/|xl/(workbook\.xml|comments)"
"""Matches the members of an XLSX archive that hold document properties, sheet names and comments."""
_ARROW_SCHEMA_KEYS = ("serialized_arrow_schema", "serialized_joined_arrow_schema")
"""The keys of a model's metadata, at any depth, whose values are Arrow schemas in base 64."""
_SAFETENSORS_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, as a little-endian integer of this size."""


@dataclass
class Document:
    """The decoded content of one file."""

    name: str
    """The name by which messages refer to the file."""
    columns: dict[str, ColumnValues] = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    """Strings that are items of a list, which is how a model and the metrics store a column's values."""
    free_text: set[str] = field(default_factory=set)
    """All other strings. These include ScoEHR's own text."""
    numbers: set[float] = field(default_factory=set)
    is_reference_table: bool = False
    """Whether the file is a copied dictionary. It lists rare codes too, so only identifiers count as disclosures."""

    def add_content(self, content: object, is_list_item: bool = False) -> None:
        """Add every key and value of nested dictionaries and lists.

        Args:
            content: A container or a scalar. Bytes are parsed as JSON if possible, and otherwise as text.
            is_list_item: Whether `content` is an item of a list, in which case a string counts as a label.
        """
        if isinstance(content, dict):
            for key, value in content.items():
                self.add_content(key)
                self.add_content(value)
        elif isinstance(content, list | tuple):
            for item in content:
                self.add_content(item, is_list_item=True)
        elif isinstance(content, bytes):
            text = content.decode(errors="replace")
            try:
                self.add_content(json.loads(text))
            except ValueError:
                self.add_content(text)
        elif isinstance(content, str):
            strings = self.labels if is_list_item else self.free_text
            strings.add(content)
        elif isinstance(content, int | float) and abs(content) < _MAX_NUMBER_MAGNITUDE:
            self.numbers.add(content)

    def add_arrow_schema(self, schema: pa.Schema) -> None:
        """Add the field names and all metadata of `schema`."""
        self.add_content([schema.metadata, *([column.name, column.metadata] for column in schema)])


class _MarkupParser(HTMLParser):
    """Adds the text and attributes of HTML or XML to a document, except for styles and coordinates."""

    def __init__(self, document: Document) -> None:
        super().__init__()
        self._document = document

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if name == "src" and value and value.startswith(_SVG_DATA_URI_PREFIX):
                _MarkupParser(self._document).feed(base64.b64decode(value.partition(",")[2]).decode())
            elif name in _TEXT_ATTRIBUTES and value and not value.startswith("data:"):
                self._document.add_content(value)

    def handle_data(self, data: str) -> None:
        if self.cdata_elem != "style":
            self._document.add_content(data.strip())

    def handle_comment(self, data: str) -> None:
        self._document.add_content(data)


def decode_json(name: str, content: object) -> Document:
    """Return a document called `name` for the parsed JSON `content`."""
    document = Document(name)
    document.add_content(content)
    return document


def decode_html(name: str, html: str) -> Document:
    """Return a document called `name` for the page `html`, including the text of its embedded SVG images."""
    document = Document(name)
    parser = _MarkupParser(document)
    parser.feed(html)
    parser.close()
    return document


def decode_model(directory: Path) -> Document:
    """Return the document for the model in `directory`: its metadata, Arrow schemas and weights header."""
    document = Document("the model")

    def decode_arrow_schemas(fields: dict[str, object]) -> dict[str, object]:
        for key in _ARROW_SCHEMA_KEYS:
            if isinstance(serialized_schema := fields.pop(key, None), str):
                document.add_arrow_schema(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(serialized_schema))))
        return fields

    document.add_content(json.loads((directory / METADATA_FILENAME).read_bytes(), object_hook=decode_arrow_schemas))
    with (directory / WEIGHTS_FILENAME).open("rb") as weights_file:
        header_length = int.from_bytes(weights_file.read(_SAFETENSORS_LENGTH_BYTES), "little")
        header = json.loads(weights_file.read(header_length))
    document.add_content({"tensors": dict.fromkeys(header), "metadata": header.get("__metadata__")})
    return document


def decode_table(path: Path, encoding: str = "utf-8", sheet: str | None = None) -> Document:
    """Return the document for a table file: its cells, unused categories, value labels and metadata.

    Args:
        path: A local file in any writable format.
        encoding: The character encoding of a text file.
        sheet: The table's sheet, in a workbook of several tables.
    """
    table = load_table(path, ReadOptions(encoding, sheet))
    document = Document(path.name, {name: ColumnValues.from_column(table[name]) for name in table.column_names})
    document.add_arrow_schema(table.schema)
    suffix = get_writable_suffix(path)
    if suffix in parquet.PARQUET_SUFFIXES:
        document.add_arrow_schema(pq.read_schema(path))
    elif suffix == ".xlsx":
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if re.match(_WORKBOOK_METADATA_PATTERN, name):
                    _MarkupParser(document).feed(archive.read(name).decode())
    elif suffix in (".sav", ".zsav", ".dta", ".xpt"):
        import pyreadstat  # deferred, because the import is slow

        readers = {".dta": pyreadstat.read_dta, ".xpt": pyreadstat.read_xport}
        metadata = readers.get(suffix, pyreadstat.read_sav)(str(path), metadataonly=True)[1]  # type: ignore[operator]
        document.add_content(vars(metadata))
        document.add_content([list(labels.values()) for labels in metadata.value_labels.values()])
    return document
