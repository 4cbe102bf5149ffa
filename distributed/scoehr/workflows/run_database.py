"""The steps of `scoehr run` that differ for a database, and for a single table that is learned as one."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.config.root import Config
from scoehr.execution.model_fitter import require_database_support
from scoehr.io.database import get_table_path, load_database, write_database
from scoehr.io.files import require_writable_table
from scoehr.io.patient_id_column import get_data_columns
from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.database.linked_database import qualify_name
from scoehr.metrics.database.suite import compute_database_metrics, compute_database_privacy
from scoehr.metrics.privacy.status import merge_privacy_results
from scoehr.preprocessing.database import prepare_database
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.release.database_values import collect_database_values, decode_database
from scoehr.release.record_copies import find_copied_persons
from scoehr.release.value_search import ProtectedValueScanner
from scoehr.synthesizer import Synthesizer
from scoehr.workflows.holdout import split_database_holdout
from scoehr.workflows.release_candidate import ReleaseCandidate, RunRequest
from scoehr.workflows.release_files import DATABASE_DIRECTORY, DATABASE_FILES_KEY

type Tables = dict[str, pa.Table]


def generate_database(request: RunRequest) -> ReleaseCandidate:
    """Hold out people, train on the others, and sample, evaluate and write the database of `request`."""
    synthesizer = request.synthesizer
    config = synthesizer.config
    require_database_support(config)
    raw_database = load_database(request.data, request.read_options)
    # The schema is inferred on all people, so that generated keys also differ from the holdout's.
    database = prepare_database(raw_database, request.schema, config)
    schema = database.schema
    formats = database.formats if request.keeps_files else {}
    directory = request.release_directory / DATABASE_DIRECTORY
    real_row_count = len(database.tables[str(schema.root)])
    row_count = request.row_count or real_row_count
    for name, table_format in formats.items():
        if name in schema.patient_tables:
            expected_row_count = len(database.tables[name]) * row_count // real_row_count
            filename = get_table_path(directory, name, table_format).name
            require_writable_table(filename, get_data_columns(database.tables[name]), expected_row_count)
    train, holdout = split_database_holdout(database, config.holdout, config.seed, config.privacy.k)
    synthesizer.fit_prepared_database(train, request.checkpoint_path, request.resume)
    synthetic = _sample_tables(synthesizer, row_count)
    synthetic, metrics = evaluate_database_sample(synthesizer, synthetic, train, holdout.tables)
    directory.mkdir()
    paths = write_database(synthetic, formats, directory)
    return ReleaseCandidate(
        synthetic=synthetic,
        path=directory,
        metrics=metrics,
        provenance={DATABASE_FILES_KEY: [path.name for path in paths], **describe_database_model(synthesizer)},
        scanner=ProtectedValueScanner(
            collect_database_values(raw_database.tables, schema, config.privacy, request.schema)
        ),
        decode_files=partial(decode_database, directory, synthetic, formats, schema),
    )


def _sample_tables(synthesizer: Synthesizer, row_count: int) -> Tables:
    return synthesizer.sample_tables(row_count, seed=synthesizer.config.seed)


def create_database_context(
    synthetic: Tables, train: PreparedDatabase, holdout: Tables, config: Config
) -> DatabaseContext:
    """Return the context that compares `synthetic` with `train` and `holdout`, with the k and seed of `config`."""
    return DatabaseContext.from_tables(synthetic, train.tables, holdout, train.schema, config.privacy.k, config.seed)


def evaluate_database_sample(
    synthesizer: Synthesizer, sample: Tables, train: PreparedDatabase, holdout: Tables
) -> tuple[Tables, dict[str, Any]]:
    """Return the tables to release, without the patients who copy a unique real record, and their metrics.

    A sample with copies is tested before they are removed, so that their removal cannot hide a memorizing model.

    Args:
        synthesizer: Supplies the settings and the executor.
        sample: The synthetic tables.
        train: The training database.
        holdout: The held-out tables.
    """
    config = synthesizer.config
    mapper = synthesizer.executor.map_tasks
    synthesizer.progress_reporter.log_message("Evaluating...")
    context = create_database_context(sample, train, holdout, config)
    copied_ids = find_copied_persons(context) if config.privacy.tests else np.empty(0, int)
    original_privacy = compute_database_privacy(context, mapper) if len(copied_ids) else None
    is_filtered = original_privacy is not None and not original_privacy["flagged"]
    if is_filtered:
        if len(copied_ids) == context.synthetic.person_count:
            raise ScoehrError("Every synthetic patient equals a unique real record, so nothing was released.")
        sample = sample | {
            name: sample[name].filter(~np.isin(context.synthetic.get_person_ids(name), copied_ids))
            for name in train.schema.patient_tables
        }
        context = create_database_context(sample, train, holdout, config)
    # The model writes the training tables' own representation, so any difference in a column is a real one.
    metrics = compute_database_metrics(
        context,
        config.privacy.tests,
        mapper,
        target=config.target,
        time=config.time,
        covariates=config.covariates,
        check_representation=False,
    )
    if original_privacy and is_filtered:
        metrics["privacy"] = merge_privacy_results(metrics["privacy"], original_privacy, "before removing copies")
        metrics["notes"].append(
            "Synthetic patients equal to a unique real record were removed. The privacy tests ran on the sample before"
            " and after that, and each reports the worse result."
        )
    return sample, metrics | {"removed_patients": len(copied_ids) if is_filtered else 0}


def describe_database_model(synthesizer: Synthesizer) -> dict[str, Any]:
    """Return the provenance entries on what the model of `synthesizer` changed, removed and noted."""
    metadata = synthesizer.database_artifact.metadata
    modified_fractions = {
        qualify_name(name, column_name): fraction
        for name, table_metadata in metadata.table_metadata.items()
        for column_name, fraction in table_metadata.modified_cell_fractions.items()
        if column_name in metadata.database_schema.tables[name].modeled_columns
    }
    return {"changed": modified_fractions, "notes": metadata.notes}
