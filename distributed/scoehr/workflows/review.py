"""`scoehr review make`: sample the records of a blinded review, and write its workbooks and key."""

from collections.abc import Sequence

import numpy as np
from pyarrow.fs import FileType

from scoehr.common.errors import ScoehrError
from scoehr.common.storage import PathOrUri, get_file_type, resolve_location, stage_output
from scoehr.io.loading import ReadOptions, load_table
from scoehr.review import MAX_REVIEWER_COUNT
from scoehr.review.records import sample_review_records
from scoehr.review.workbooks import UNBLINDING_KEY_FILENAME, write_review_files
from scoehr.schema.table_schema import load_schema
from scoehr.workflows.single_table import require_single_table


def create_review(
    synthetic: PathOrUri,
    train: PathOrUri,
    output_directory: PathOrUri,
    *,
    reviewer_count: int,
    records_per_source: int,
    complaints: Sequence[str],
    schema: PathOrUri | None,
    read_options: ReadOptions,
    seed: int | None,
    overwrite: bool,
) -> int:
    """Write the workbooks and the unblinding key, and return the number of records in each workbook.

    Args:
        synthetic: The synthetic table.
        train: The real table that the generator was trained on.
        output_directory: The destination.
        reviewer_count: The number of workbooks.
        records_per_source: The number of real records, and of synthetic ones.
        complaints: Filters of the form `COL[=VALUE]`, of which a sampled row must match one.
        schema: The path of a schema file, or None to infer the schema.
        read_options: How to read the tables. The sheet applies only to `train`.
        seed: The seed of the blinding. If None, the blinding cannot be reproduced from the source code.
        overwrite: Whether to replace an earlier review, including the workbooks of any additional reviewers.
    """
    require_single_table(synthetic, ReadOptions(read_options.encoding), "review")
    require_single_table(train, read_options, "review")
    rng = np.random.default_rng(seed)
    declared_schema = load_schema(schema)
    key_path = f"{resolve_location(output_directory)}/{UNBLINDING_KEY_FILENAME}"
    if not overwrite and get_file_type(key_path) == FileType.File:
        raise ScoehrError(
            f"{output_directory} contains a review. "
            "--overwrite replaces its key and workbooks, with any ratings in them."
        )
    previous_workbooks = [f"workbooks/reviewer-{number}.xlsx" for number in range(1, MAX_REVIEWER_COUNT + 1)]
    with stage_output(
        output_directory, overwrite, marker_filename=UNBLINDING_KEY_FILENAME, stale_paths=previous_workbooks
    ) as staging_path:
        synthetic_table = load_table(synthetic, ReadOptions(read_options.encoding))
        train_table = load_table(train, read_options)
        records = sample_review_records(
            synthetic_table, train_table, declared_schema, records_per_source, complaints, rng
        )
        write_review_files(records, reviewer_count, staging_path, rng)
    return len(records)
