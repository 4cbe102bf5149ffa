"""Several independent samples of one request, for the combining rules of multiple synthesis."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from scoehr.common import storage
from scoehr.common.errors import ScoehrError
from scoehr.common.seeding import SeedSequence
from scoehr.common.storage import PathOrUri
from scoehr.sampling.factory import SampleOptions, resolve_seed, validate_count
from scoehr.sampling.shard_writer import is_directory_path

MANIFEST_FILENAME = "_datasets.json"
_DATASET_NAME_PATTERN = re.compile(r"synthetic_\d+\.parquet")


def create_dataset_options(
    dataset_count: int, row_count: int | None, options: SampleOptions, patient_count: int, seed_sequence: SeedSequence
) -> list[SampleOptions]:
    """Return the options of each dataset. They differ only in their seeds.

    Args:
        dataset_count: The number of datasets.
        row_count: The number of rows of each, if the caller stated it.
        options: The keyword arguments of the call.
        patient_count: The number of training patients, which is the size of a dataset unless the call states one.
        seed_sequence: Supplies the root of the seeds if `options` has no seed.
    """
    dataset_count = validate_count(dataset_count, "datasets")
    if row_count is None and options.get("patients") is None and options.get("given") is None:
        options = {**options, "patients": patient_count}
    dataset_seeds = SeedSequence(resolve_seed(options, seed_sequence).value)
    return [{**options, "seed": dataset_seeds.generate_seed().value} for _ in range(dataset_count)]


def write_datasets(
    dataset_options: Sequence[SampleOptions],
    write_dataset: Callable[[Path, SampleOptions], None],
    output_directory: PathOrUri,
    overwrite: bool,
) -> None:
    """Write `synthetic_1.parquet` and so on, and a manifest of their seeds. Nothing appears until all are written.

    Args:
        dataset_options: The result of `create_dataset_options`.
        write_dataset: Samples one dataset to a path.
        output_directory: The destination.
        overwrite: Whether to replace an earlier output, including its surplus datasets.
    """
    if not is_directory_path(output_directory):
        raise ScoehrError(f"--datasets writes a directory, but --out is {output_directory}. End it with /.")
    digit_count = len(str(len(dataset_options)))
    earlier_names = list(filter(_DATASET_NAME_PATTERN.fullmatch, storage.list_directory(output_directory)))
    with storage.stage_output(output_directory, overwrite, MANIFEST_FILENAME, earlier_names) as staging_directory:
        seeds = {}
        for number, options in enumerate(dataset_options, 1):
            name = f"synthetic_{number:0{digit_count}}.parquet"
            write_dataset(staging_directory / name, options)
            seeds[name] = options["seed"]
        storage.write_bytes(staging_directory / MANIFEST_FILENAME, json.dumps({"seeds": seeds}).encode())
