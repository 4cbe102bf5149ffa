"""The files that `scoehr run` owns in its output directory. `--overwrite` removes these and no others."""

import json
from contextlib import suppress
from pathlib import PurePath

from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri, read_bytes, resolve_location
from scoehr.io.files import WRITABLE_SUFFIXES
from scoehr.serialization.artifact import METADATA_FILENAME, WEIGHTS_FILENAME

METRICS_FILENAME = "metrics.json"
MODEL_DIRECTORY = "model"
RELEASE_DIRECTORY = "release"
REPORT_FILENAME = "report.html"
RELEASE_FILE_KEY = "release_file"
"""The key, under `provenance` in the metrics, of the synthetic table's file name."""
DATABASE_DIRECTORY = "synthetic"
DATABASE_FILES_KEY = "release_files"
"""The key, under `provenance`, of the names of a database's files in `DATABASE_DIRECTORY`."""


def get_release_file_name(suffix: str) -> str:
    """Return the name of the synthetic table's file in the format of `suffix`."""
    return f"synthetic{suffix}"


def list_previous_outputs(output_directory: PathOrUri) -> list[str]:
    """Return the paths, relative to `output_directory`, of the files that an earlier run may have written.

    The earlier metrics name the synthetic tables' files, so a copy that the user saved in another format is kept. If
    they do not, the file name of every output format is listed.
    """
    table_names = [get_release_file_name(suffix) for suffix in WRITABLE_SUFFIXES]
    with suppress(ScoehrError, ValueError, LookupError, TypeError):
        metrics = json.loads(read_bytes(f"{resolve_location(output_directory)}/{METRICS_FILENAME}"))
        if DATABASE_FILES_KEY in metrics["provenance"]:
            filenames = metrics["provenance"][DATABASE_FILES_KEY]
            table_names = [f"{DATABASE_DIRECTORY}/{name}" for name in filenames if PurePath(name).name == name]
        elif metrics["provenance"][RELEASE_FILE_KEY] in table_names:
            table_names = [metrics["provenance"][RELEASE_FILE_KEY]]
    return [
        REPORT_FILENAME,
        f"{MODEL_DIRECTORY}/{METADATA_FILENAME}",
        f"{MODEL_DIRECTORY}/{WEIGHTS_FILENAME}",
        *(f"{RELEASE_DIRECTORY}/{name}" for name in (REPORT_FILENAME, *table_names)),
    ]
