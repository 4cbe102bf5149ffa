"""What `scoehr run` generates from a table or a database, before it decides on the release."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from scoehr.common.storage import PathOrUri
from scoehr.io.loading import ReadOptions
from scoehr.release.documents import Document
from scoehr.release.value_search import ProtectedValueScanner
from scoehr.synthesizer import Synthesizer


@dataclass(frozen=True)
class RunRequest:
    """The arguments of one run. `run_pipeline` documents them."""

    synthesizer: Synthesizer
    data: Any
    schema: Any
    read_options: ReadOptions
    row_count: int | None
    checkpoint_path: PathOrUri | None
    resume: bool
    release_directory: Path
    """The existing staging directory for the synthetic files."""
    keeps_files: bool
    """Whether the user receives the files. Otherwise they are Parquet, whatever the input's format."""


@dataclass(frozen=True)
class ReleaseCandidate:
    """An evaluated sample whose files are staged."""

    synthetic: pa.Table | dict[str, pa.Table]
    path: Path
    """The file, or the directory of a database's files."""
    metrics: dict[str, Any]
    provenance: dict[str, Any]
    scanner: ProtectedValueScanner
    decode_files: Callable[[], Iterable[Document]]
