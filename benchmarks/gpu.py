"""Fit time, sampling speed and detection AUC on a GPU and on one CPU core. It does not use Ray.

python benchmarks/gpu.py [TABLE ...] [--seeds 0 1 2] [--devices cuda cpu] [--config FILE]

Without a TABLE it uses 20,000 simulated patients. GPU runs are sequential; CPU runs use spare cores concurrently.
"""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import pyarrow as pa
import torch
from detection import measure_detection

from scoehr import Config, Synthesizer
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.preprocessing.prepare import load_table, prepare_table
from scoehr.workflows.holdout import split_train_holdout

SIMULATED_ROW_COUNT = 20_000
HOLDOUT_FRACTION = 0.3
HEADER = """| Table | Training rows x columns | Device | Seed | Fit, s | Rows a second | Detection AUC |
|---|--:|---|--:|--:|--:|--:|"""


def measure_run(path: Path | None, config: Config, sample_row_count: int) -> str:
    """Fit, sample and score one model on one thread, and return its row of the result table.

    Args:
        path: The table, or None for simulated patients.
        config: The settings, which include the device and the seed. The split does not depend on the seed.
        sample_row_count: The number of rows whose generation is timed, after a first sample that is scored.
    """
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    table, schema = prepare_table(load_table(path or simulate_emergency_visits(SIMULATED_ROW_COUNT)), None, config)
    train, holdout = split_train_holdout(table, schema, HOLDOUT_FRACTION, 0, config.privacy.k)

    start_time = time.perf_counter()
    model = Synthesizer(config, quiet=True).fit(train, schema)
    fit_seconds = time.perf_counter() - start_time

    synthetic = pa.concat_tables(model.sample_chunks(len(holdout)))
    start_time = time.perf_counter()
    row_count = sum(len(chunk) for chunk in model.sample_chunks(sample_row_count))
    rows_per_second = row_count / (time.perf_counter() - start_time)

    detection = measure_detection(synthetic, train, holdout, schema)
    table_name = path.name if path else "simulated"
    return (
        f"| {table_name} | {len(train):,} x {train.num_columns} | {config.compute.device} | {config.seed} "
        f"| {fit_seconds:.1f} | {rows_per_second:,.0f} | {detection:.3f} |"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", type=Path, metavar="TABLE")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--devices", nargs="+", choices=["cuda", "cpu"], default=["cuda", "cpu"])
    parser.add_argument("--config", type=Path, help="a YAML config; by default, the default preset")
    parser.add_argument("--rows", type=int, default=100_000, help="the number of rows whose generation is timed")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if "cuda" in arguments.devices:
        if not torch.cuda.is_available():
            sys.exit("torch finds no CUDA device. Pass --devices cpu to measure the CPU alone.")
        print(f"GPU: {torch.cuda.get_device_name()}")
    print(f"torch {torch.__version__}, {os.cpu_count()} CPU cores\n\n{HEADER}", flush=True)

    os.environ["OMP_NUM_THREADS"] = "1"  # inherited by the worker processes
    process_counts = {"cuda": 1, "cpu": max(1, (os.cpu_count() or 1) // 2 - 1)}
    context = multiprocessing.get_context("spawn")  # CUDA cannot be initialized in a forked process
    with ExitStack() as stack:
        futures = []
        for device in arguments.devices:
            pool = stack.enter_context(ProcessPoolExecutor(process_counts[device], context))
            for seed, path in product(arguments.seeds, arguments.tables or [None]):
                config = Config.from_source(arguments.config, seed=seed, compute={"device": device})
                futures.append(pool.submit(measure_run, path, config, arguments.rows))
        for future in as_completed(futures):
            print(future.result(), flush=True)


if __name__ == "__main__":
    main()
