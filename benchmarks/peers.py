"""Compare ScoEHR with TabularARGN, synthpop and a Gaussian-latent ablation, on the same rows and one thread each.

python benchmarks/peers.py TABLE... --out DIR [--seeds 0 1 2] [--minutes 30]

For each TABLE, such as data/diabetes, there are data/diabetes.train.parquet and data/diabetes.test.parquet. Finished
runs in DIR are reused, so a peer is fitted once. Each peer is installed into DIR/NAME-environment.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from detection import measure_detection

GENERATORS = ["scoehr", "gaussian", "argn", "synthpop"]
PEER_REQUIREMENTS = {"argn": ["torch==2.13.0", "mostlyai-engine==2.7.3"], "synthpop": ["synthpop-py==0.1.3", "pyarrow"]}
SINGLE_THREAD_OFFLINE_ENV = dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "HF_HUB_OFFLINE"], "1"
)


def install_peer(name: str, directory: Path) -> str:
    """Install the peer `name` into a virtual environment at `directory`, and return the path of its interpreter."""
    python_path = directory / "bin" / "python"
    if not (directory / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([python_path, "-m", "pip", "install", "--quiet", *PEER_REQUIREMENTS[name]], check=True)
        # These fail to import with a CPU build of torch, and tables do not need them.
        subprocess.run(
            [python_path, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision", "torchaudio"], check=True
        )
        (directory / "installed").touch()
    return str(python_path)


def measure_generator(
    python_path: str, name: str, table_prefix: str, seed: int, max_minutes: float, row_factor: int, directory: Path
) -> dict[str, float]:
    """Fit, sample and score one generator, unless its result is cached, and return the measurements.

    Args:
        python_path: The interpreter of the generator's environment.
        name: One of `GENERATORS`.
        table_prefix: The path of the tables without `.train.parquet` or `.test.parquet`.
        seed: The training seed.
        max_minutes: The time limit of the peer's training.
        row_factor: The number of sampled rows per training row.
        directory: The output directory of this run.
    """
    result_path = directory / "result.json"
    train_path = f"{table_prefix}.train.parquet"
    if not result_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        command = [
            python_path,
            Path(__file__).with_name("contender.py"),
            name,
            train_path,
            directory,
            str(seed),
            str(max_minutes),
            str(row_factor),
        ]
        _, status, usage = os.wait4(subprocess.Popen(command, env=os.environ | SINGLE_THREAD_OFFLINE_ENV).pid, 0)
        if status:
            sys.exit(f"Generator {name!r} failed on {table_prefix} with wait status {status}.")
        tables = (directory / "synthetic.parquet", train_path, f"{table_prefix}.test.parquet")
        # A child's peak memory starts at its parent's, so scoring runs in a subprocess to keep this process small.
        with ProcessPoolExecutor(1) as executor:
            detection = executor.submit(measure_detection, *tables).result()
        measurements = {"detection": detection, "peak_gb": usage.ru_maxrss / 1e6}
        result_path.write_text(json.dumps(json.loads((directory / "times.json").read_text()) | measurements))
    return json.loads(result_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--generators", nargs="+", choices=GENERATORS, default=GENERATORS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--minutes", type=float, default=30, help="the time limit of the peer's training")
    parser.add_argument("--row-factor", type=int, default=1, help="the number of sampled rows per training row")
    arguments = parser.parse_args()
    print(
        "| Table | Generator | Seed | Detection AUC | Fit, CPU s | Rows per CPU s | Peak GB |",
        "|---|---|--:|--:|--:|--:|--:|",
        sep="\n",
    )
    for table_prefix in arguments.tables:
        for name in arguments.generators:
            python_path = sys.executable
            if name in PEER_REQUIREMENTS:
                python_path = install_peer(name, arguments.out / f"{name}-environment")
            for seed in arguments.seeds:
                run_directory = arguments.out / f"{Path(table_prefix).name}-{name}-{seed}"
                result = measure_generator(
                    python_path, name, table_prefix, seed, arguments.minutes, arguments.row_factor, run_directory
                )
                rows_per_second = result["rows"] / result["sample_cpu"]
                cells = f"{result['detection']:.3f} | {result['fit_cpu']:,.0f} | {rows_per_second:,.0f}"
                print(
                    f"| {Path(table_prefix).name} | {name} | {seed} | {cells} | {result['peak_gb']:.1f} |", flush=True
                )


if __name__ == "__main__":
    main()
