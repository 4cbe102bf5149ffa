"""Measure the time and memory of large jobs, on a two-node Ray cluster on loopback with one CPU per node.

    python benchmarks/scale.py sample MODEL [--rows 1000000 10000000]
    python benchmarks/scale.py evaluate MODEL --train DATA --holdout DATA [--rows 100000 1000000]
    python benchmarks/scale.py stream DATA [--times 10] [options of `scoehr fit`]
    python benchmarks/scale.py workers DATA [options of `scoehr fit`]

CPU is the user and system time of all processes, including Ray's. Memory is the peak of the largest process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meter import measure_python_command

from scoehr.cluster.runtime import isolate_ray_environment
from scoehr.io.files import read_table, write_table

TWO_WORKER_OPTIONS = ("--workers", 2, "--device", "cpu")
DEFAULT_ROW_COUNTS = {"sample": [10**6, 10**7], "evaluate": [10**5, 10**6]}


@contextmanager
def start_two_node_cluster(directory: Path) -> Iterator[dict[str, str]]:
    """Start the cluster with its ready file in `directory`, and yield the environment variables that connect to it."""
    script = Path(__file__).parents[1] / "tests" / "ray_clusters" / "two_nodes.py"
    ready_path = directory / "ready"
    os.environ["RAY_AUTH_MODE"] = "token"
    with (
        isolate_ray_environment(),
        subprocess.Popen([sys.executable, script, ready_path], stdin=subprocess.PIPE) as nodes,
    ):
        while not (ready_path.exists() and ready_path.read_text()):
            if nodes.poll() is not None:
                sys.exit(f"The cluster failed to start: exit status {nodes.returncode}.")
            time.sleep(0.5)
        yield os.environ | {"RAY_ADDRESS": ready_path.read_text().split()[0]}


def print_command_usage(label: str, environment: dict[str, str], *arguments: object) -> None:
    """Run `scoehr` with `arguments` in `environment`, and print a table row that starts with `label`."""
    usage = measure_python_command("-m", "scoehr", *arguments, environment=environment)
    print(f"| {label} | {usage.wall_seconds:.0f} | {usage.cpu_seconds:.0f} | {usage.peak_megabytes:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["sample", "evaluate", "stream", "workers"])
    parser.add_argument("source", help="a model or a table")
    parser.add_argument("--rows", nargs="+", type=int)
    parser.add_argument("--times", type=int, default=10)
    arguments, options = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        start_two_node_cluster(Path(temporary_directory)) as cluster_environment,
    ):
        directory = Path(temporary_directory)
        print("| Job | Wall s | CPU s | Largest process, MB |\n|---|--:|--:|--:|", flush=True)
        if arguments.job in ("sample", "evaluate"):
            for row_count in arguments.rows or DEFAULT_ROW_COUNTS[arguments.job]:
                output_path = directory / str(row_count)
                print_command_usage(
                    f"Sample {row_count:,} rows",
                    cluster_environment,
                    "sample",
                    arguments.source,
                    "--rows",
                    row_count,
                    "--out",
                    output_path,
                    *TWO_WORKER_OPTIONS,
                )
                if arguments.job == "evaluate":
                    report_options = ("--out", directory / f"report {row_count}", "--workers", 2)
                    print_command_usage(
                        f"Evaluate {row_count:,} rows",
                        cluster_environment,
                        "evaluate",
                        output_path,
                        *report_options,
                        *options,
                    )
        elif arguments.job == "stream":
            table = read_table(arguments.source)
            (directory / "parts").mkdir()
            for part_index in range(arguments.times):
                write_table(table, directory / "parts" / f"{part_index:04}.parquet")
            label = f"Fit {arguments.times * len(table):,} rows of {table.num_columns} columns"
            print_command_usage(
                label,
                cluster_environment,
                "fit",
                directory / "parts",
                "--out",
                directory / "model",
                *TWO_WORKER_OPTIONS,
                *options,
            )
        else:
            for worker_count in (1, 2):
                worker_options = (
                    "--out",
                    directory / f"model {worker_count}",
                    "--workers",
                    worker_count,
                    "--device",
                    "cpu",
                )
                print_command_usage(
                    f"Fit on {worker_count} of Ray's workers",
                    cluster_environment,
                    "fit",
                    arguments.source,
                    *worker_options,
                    *options,
                )


if __name__ == "__main__":
    main()
