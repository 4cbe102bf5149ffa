"""Measure wall time and peak memory of each job through Python, the command line and a local two-worker Ray cluster.

python benchmarks/interfaces.py TABLE... [--rows 100000]

For each TABLE, such as data/diabetes, there are data/diabetes.train.parquet and data/diabetes.test.parquet. Python's
times exclude its imports. The other times cover the whole command.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from meter import measure_python_command

IMPUTED_ROW_COUNT = 500
MASKED_FRACTION = 0.2
TIMED_SCRIPT_TEMPLATE = """
import pathlib, time
from scoehr import Synthesizer, evaluate
from scoehr.io.files import read_table
from scoehr.schema_inference.infer import infer_schema
start_time = time.monotonic()
{call}
pathlib.Path({elapsed_path!r}).write_text(str(time.monotonic() - start_time))
"""


def build_jobs(
    table_prefix: str, masked_path: str, row_count: int, directory: Path
) -> dict[str, tuple[str, list[object]]]:
    """Return each job's Python expression and its equivalent command-line arguments.

    Args:
        table_prefix: The path of the tables without `.train.parquet` or `.test.parquet`.
        masked_path: The table to impute.
        row_count: The number of rows to sample.
        directory: The output directory of the jobs.
    """
    train_path = f"{table_prefix}.train.parquet"
    test_path = f"{table_prefix}.test.parquet"
    model_path = str(directory / "model")
    sample_path = str(directory / "sample.parquet")
    imputed_path = str(directory / "imputed.parquet")
    report_path = str(directory / "report")
    load_call = f"Synthesizer.load({model_path!r})"
    return {
        "inspect": (f"infer_schema(read_table({train_path!r}))", [train_path]),
        "fit": (f"Synthesizer().fit({train_path!r}).save({model_path!r})", [train_path, "--out", model_path]),
        "sample": (
            f"{load_call}.sample_to({sample_path!r}, {row_count})",
            [model_path, "--rows", row_count, "--out", sample_path],
        ),
        "evaluate": (
            f"evaluate({sample_path!r}, train={train_path!r}, holdout={test_path!r}).write_report({report_path!r})",
            [sample_path, "--train", train_path, "--holdout", test_path, "--out", report_path],
        ),
        "impute": (
            f"{load_call}.impute_to({imputed_path!r}, {masked_path!r})",
            [model_path, masked_path, "--out", imputed_path],
        ),
    }


def measure_interfaces(table_prefix: str, row_count: int, directory: Path) -> dict[str, list[str]]:
    """Run every job through each interface, and return the formatted measurements by job.

    Args:
        table_prefix: The path of the tables without `.train.parquet` or `.test.parquet`.
        row_count: The number of rows to sample.
        directory: An empty temporary directory.
    """
    test_frame = pd.read_parquet(f"{table_prefix}.test.parquet")[:IMPUTED_ROW_COUNT]
    masked_path = directory / "masked.pq"
    elapsed_path = directory / "elapsed_seconds"
    test_frame.mask(np.random.default_rng(0).random(test_frame.shape) < MASKED_FRACTION).to_parquet(masked_path)
    cells: dict[str, list[str]] = {}
    for interface, options in {"python": None, "command": [], "ray": ["--workers", 2]}.items():
        (directory / interface).mkdir()
        for job, (call, arguments) in build_jobs(
            table_prefix, str(masked_path), row_count, directory / interface
        ).items():
            if options is None:
                usage = measure_python_command(
                    "-c", TIMED_SCRIPT_TEMPLATE.format(call=call, elapsed_path=str(elapsed_path))
                )
                usage = usage._replace(wall_seconds=float(elapsed_path.read_text()))
            elif options and job == "inspect":
                continue
            else:
                usage = measure_python_command("-m", "scoehr", job, *arguments, *options)
            cells.setdefault(job, []).append(f"{usage.wall_seconds:.1f} s, {usage.peak_megabytes / 1000:.1f} GB")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--rows", type=int, default=100_000, help="the number of rows to sample and evaluate")
    arguments = parser.parse_args()
    print("| Table | Job | Python | Command line | Ray |\n|---|---|--:|--:|--:|")
    for table_prefix in arguments.tables:
        with tempfile.TemporaryDirectory() as directory:
            for job, cells in measure_interfaces(table_prefix, arguments.rows, Path(directory)).items():
                print(f"| {Path(table_prefix).name} | {job} | {' | '.join([*cells, ''][:3])} |", flush=True)


if __name__ == "__main__":
    main()
