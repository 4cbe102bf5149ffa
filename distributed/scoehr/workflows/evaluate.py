"""`scoehr evaluate`: evaluate a synthetic file, and write the metrics and the report."""

from typing import Any

from pyarrow.fs import FileType

from scoehr.common.storage import PathOrUri, get_file_type, stage_output
from scoehr.config.compute import ComputeConfig
from scoehr.evaluation import EvaluationResult, evaluate
from scoehr.execution.factory import create_executor
from scoehr.io.database import is_database
from scoehr.io.files import infer_output_suffix
from scoehr.io.parquet import PARQUET_SUFFIXES
from scoehr.workflows.release_files import METRICS_FILENAME, REPORT_FILENAME


def evaluate_to_directory(
    synthetic: PathOrUri, output_directory: PathOrUri, compute: ComputeConfig, overwrite: bool, **options: Any
) -> EvaluationResult:
    """Write `metrics.json` and `report.html`.

    Args:
        synthetic: The synthetic file, shard directory or database.
        output_directory: The destination.
        compute: Where the metrics are computed.
        overwrite: Whether to replace an earlier output.
        **options: Passed to `evaluate`.
    """
    executor = create_executor(compute)
    is_table = get_file_type(synthetic) != FileType.NotFound and not is_database(synthetic)
    if is_table and infer_output_suffix(synthetic) in PARQUET_SUFFIXES:
        executor.check_shared_path(synthetic)  # the workers read a large Parquet table themselves
    with stage_output(output_directory, overwrite, METRICS_FILENAME) as staging_directory:
        result = evaluate(synthetic, mapper=executor.map_tasks, **options)
        result.write_metrics(staging_directory / METRICS_FILENAME)
        result.write_report(staging_directory / REPORT_FILENAME)
    return result
