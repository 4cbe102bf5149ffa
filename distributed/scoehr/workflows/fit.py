"""`scoehr fit`: train a model, and save it unless it contains protected real values."""

from typing import cast

from scoehr.common.checkpoint_store import get_checkpoint_path
from scoehr.common.storage import PathOrUri, remove_path, stage_output
from scoehr.io.database import load_database
from scoehr.io.loading import ReadOptions, load_table
from scoehr.preprocessing.streaming import requires_streaming
from scoehr.release.checks import build_protected_value_scanner, check_model_disclosures
from scoehr.release.database_values import collect_database_values
from scoehr.release.value_search import ProtectedValueScanner
from scoehr.serialization.artifact import METADATA_FILENAME
from scoehr.synthesizer import Synthesizer


def fit_and_save_model(
    synthesizer: Synthesizer,
    data: PathOrUri | list[str],
    output_directory: PathOrUri,
    *,
    schema: PathOrUri | None,
    encoding: str | None,
    sheet: str | None,
    resume: bool,
    overwrite: bool,
) -> None:
    """Fit `synthesizer` to `data`, a table or a database, and write the model to `output_directory`.

    `schema`, `encoding`, `sheet` and `resume` are passed to `Synthesizer.fit`. `overwrite` replaces an earlier model.
    """
    privacy = synthesizer.config.privacy
    checkpoint_path = get_checkpoint_path(output_directory)
    with stage_output(output_directory, overwrite, METADATA_FILENAME) as staging_directory:
        synthesizer.fit(data, schema, encoding=encoding, sheet=sheet, checkpoint=checkpoint_path, resume=resume)
        synthesizer.trained_model.save_to_directory(staging_directory)
        read_options = ReadOptions(encoding, sheet, note_callback=lambda note: None)
        if synthesizer.is_database:
            raw_tables = load_database(data, read_options).tables
            protected_values = collect_database_values(raw_tables, synthesizer.database_schema, privacy, schema)
            check_model_disclosures(ProtectedValueScanner(protected_values), staging_directory)
        elif requires_streaming(cast("PathOrUri", data), synthesizer.config):
            synthesizer.progress_reporter.log_message(
                "The table exceeds max_cells_in_memory, so the model was not searched for its values."
            )
        else:
            raw_table = load_table(cast("PathOrUri", data), read_options)
            scanner = build_protected_value_scanner(raw_table, synthesizer.schema, privacy, schema)
            check_model_disclosures(scanner, staging_directory)
    remove_path(checkpoint_path)
