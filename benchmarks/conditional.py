"""Score conditional sampling and imputation against held-out patients, for a model fitted to TRAIN.

python benchmarks/conditional.py subgroups MODEL TRAIN HOLDOUT CONDITION... [--repeats 20]
python benchmarks/conditional.py speed MODEL TRAIN HOLDOUT CONDITION... [--rows 100000]
python benchmarks/conditional.py impute MODEL TRAIN HOLDOUT [--rows 100000]

Join the conditions of one subgroup with ` & `. `--pick N --seed S` adds N random subgroups of one value each, among the
values with a frequency of 3% to 20%, or for `speed` 0.4% to 0.6%. Times are CPU seconds.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

from scoehr import Synthesizer
from scoehr.io.files import read_table
from scoehr.metrics.data.context import encode_real_tables
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.utility.classifiers import compute_detection_auc
from scoehr.sampling.conditions.parser import parse_conditions
from scoehr.schema.constraints import ParsedTable

MASKED_FRACTION = 0.2
SUBGROUP_FREQUENCY_RANGES = {"subgroups": (0.03, 0.2), "speed": (0.004, 0.006)}
CONDITION_SEPARATOR = " & "


class BenchmarkInputs(NamedTuple):
    """The fitted model and the real tables."""

    model: Synthesizer
    train: pa.Table
    holdout: pa.Table


def sample_subgroups(train: pa.Table, frequency_range: tuple[float, float], count: int, seed: int) -> list[str]:
    """Return random `column=value` conditions, at most one per column so that no column dominates the list.

    Args:
        train: The table whose values are eligible.
        frequency_range: The inclusive bounds on an eligible value's frequency.
        count: The maximum number of conditions.
        seed: The seed of the selection.
    """
    rng = np.random.default_rng(seed)
    conditions = []
    for name, column in train.to_pandas().items():
        frequencies = column.value_counts() / len(column)
        values = frequencies[frequencies.between(*frequency_range)].sort_index().index
        if len(values):
            conditions.append(f"{name}={values[rng.integers(len(values))]}")
    return rng.permutation(conditions)[:count].tolist()


def match_subgroups(model: Synthesizer, table: pa.Table, subgroups: list[str]) -> list[np.ndarray]:
    """Return a row mask of `table` for each of `subgroups`, which are parsed with the codec of `model`."""
    parsed_table = ParsedTable(model.schema.parse_table(table), model.schema.modeled_columns)
    masks = []
    for subgroup in subgroups:
        conditions = parse_conditions(subgroup.split(CONDITION_SEPARATOR), model.artifact.metadata.codec)
        masks.append(np.all([condition.match_rows(parsed_table) for condition in conditions], axis=0))
    return masks


def benchmark_subgroups(inputs: BenchmarkInputs, arguments: argparse.Namespace) -> None:
    """Print the detection AUC of each subgroup in `arguments`, for the model of `inputs`.

    Each repeat uses new rows and folds. The baseline compares equally many random held-out rows with unconditional
    samples.
    """
    model, train, holdout = inputs
    encoder, (_, encoded_holdout) = encode_real_tables(model.schema, [train, holdout], model.config.privacy.k)
    rng = np.random.default_rng(0)

    def compute_mean_auc(real: EncodedTable, where: list[str] | None, row_count: int) -> float:
        synthetic = encoder(pa.concat_tables(model.sample_chunks(row_count * arguments.repeats, where=where)), 0)
        aucs = []
        for repeat in range(arguments.repeats):
            real_rows = real.sample_rows(row_count, rng)
            synthetic_rows = synthetic.take_rows(np.arange(row_count) + repeat * row_count)
            aucs.append(compute_detection_auc(real_rows, synthetic_rows, repeat)["value"])
        return float(np.mean(aucs))

    print("| Subgroup | Frequency | Rows per table | Conditional AUC | Unconditional AUC | Excess |")
    print("|---|--:|--:|--:|--:|--:|")
    excesses = []
    row_masks = match_subgroups(model, holdout, arguments.conditions)
    for subgroup, row_mask in zip(arguments.conditions, row_masks, strict=True):
        row_count = min(int(row_mask.sum()), arguments.rows)
        real_subgroup = encoded_holdout.take_rows(np.flatnonzero(row_mask))
        conditional_auc = compute_mean_auc(real_subgroup, subgroup.split(CONDITION_SEPARATOR), row_count)
        baseline_auc = compute_mean_auc(encoded_holdout, None, row_count)
        excesses.append(conditional_auc - baseline_auc)
        print(
            f"| `{subgroup}` | {row_mask.mean():.1%} | {row_count:,} | {conditional_auc:.3f} | {baseline_auc:.3f}"
            f" | {excesses[-1]:+.3f} |"
        )
    print(f"Mean excess: {np.mean(excesses):+.3f}")


def benchmark_speed(inputs: BenchmarkInputs, arguments: argparse.Namespace) -> None:
    """Print the sampling throughput of each subgroup in `arguments`, for the model of `inputs`."""

    def measure_throughput(where: list[str] | None) -> float:
        start_time = time.process_time()
        row_count = sum(map(len, inputs.model.sample_chunks(arguments.rows, where=where)))
        return row_count / (time.process_time() - start_time)

    baseline_throughput = measure_throughput(None)
    print("| Subgroup | Frequency | Rows per second | Relative to unconditional |\n|---|--:|--:|--:|")
    print(f"| All | | {baseline_throughput:,.0f} | |")
    row_masks = match_subgroups(inputs.model, inputs.train, arguments.conditions)
    for subgroup, row_mask in zip(arguments.conditions, row_masks, strict=True):
        throughput = measure_throughput(subgroup.split(CONDITION_SEPARATOR))
        print(f"| `{subgroup}` | {row_mask.mean():.2%} | {throughput:,.0f} | {throughput / baseline_throughput:.2f} |")


def impute_iteratively(
    train: pd.DataFrame, masked: pd.DataFrame, numeric_names: list[str], sample_posterior: bool
) -> pd.DataFrame:
    """Impute with scikit-learn's `IterativeImputer`, on standardized numbers and one-hot categories.

    Args:
        train: The rows to which the imputer is fitted.
        masked: The rows to impute.
        numeric_names: The numeric columns. All others are categorical.
        sample_posterior: Whether to sample each value instead of taking its conditional mean.
    """
    combined = pd.concat([train, masked], ignore_index=True)
    means = train[numeric_names].mean()
    scales = train[numeric_names].std()
    one_hot_blocks = {
        name: pd.get_dummies(combined[name], dtype=float).mask(combined[name].isna())
        for name in masked
        if name not in numeric_names
    }
    features = pd.concat({"": (combined[numeric_names] - means) / scales} | one_hot_blocks, axis=1)
    matrix = features.to_numpy()
    imputer = IterativeImputer(
        random_state=0,
        min_value=np.nanmin(matrix, 0),
        max_value=np.nanmax(matrix, 0),
        sample_posterior=sample_posterior,
    )
    with warnings.catch_warnings(action="ignore"):  # the imputer may not converge within its 10 iterations
        imputer.fit(matrix[: len(train)])
        imputed = pd.DataFrame(imputer.transform(matrix[len(train) :]), columns=features.columns)
    return (imputed[""] * scales + means).assign(**{name: imputed[name].idxmax(axis=1) for name in one_hot_blocks})


def benchmark_imputation(inputs: BenchmarkInputs, arguments: argparse.Namespace) -> None:
    """Print the imputation errors on the held-out rows of `inputs`, limited to the row count in `arguments`.

    Numeric errors are in units of each column's standard deviation. Categories are scored by their error rate.
    """
    model = inputs.model
    column_types = model.schema.modeled_columns
    train = inputs.train.select(list(column_types)).to_pandas()
    expected = inputs.holdout[: arguments.rows].select(list(column_types)).to_pandas()
    is_masked = expected.notna() & (np.random.default_rng(0).random(expected.shape) < MASKED_FRACTION)
    masked = expected.mask(is_masked)
    numeric_names = [name for name, column_type in column_types.items() if column_type.kind in ("continuous", "count")]
    category_names = [name for name in expected if name not in numeric_names]
    methods = {
        "`impute --best-guess`": lambda: model.impute(masked, best_guess=True),
        "`IterativeImputer`": lambda: impute_iteratively(train, masked, numeric_names, False),
        "`impute`, one sample": lambda: model.impute(masked),
        "`IterativeImputer(sample_posterior=True)`": lambda: impute_iteratively(train, masked, numeric_names, True),
    }
    print("| Method | Numeric RMSE | Numeric MAE | Category error rate | CPU s |\n|---|--:|--:|--:|--:|")
    for name, impute_table in methods.items():
        start_time = time.process_time()
        # A value that a constraint keeps missing is scored as the column mean.
        imputed = impute_table().fillna(train[numeric_names].mean())
        errors = (imputed[numeric_names] - expected[numeric_names]) / train[numeric_names].std()
        errors = errors.where(is_masked[numeric_names])
        is_wrong = (imputed[category_names] != expected[category_names]).to_numpy()
        error_rate = is_wrong[is_masked[category_names].to_numpy()].mean()
        rmse = errors.pow(2).mean().pow(0.5).mean()
        mae = errors.abs().mean().mean()
        cpu_seconds = time.process_time() - start_time
        print(f"| {name} | {rmse:.3f} | {mae:.3f} | {error_rate:.3f} | {cpu_seconds:.0f} |", flush=True)


BENCHMARKS = {"subgroups": benchmark_subgroups, "speed": benchmark_speed, "impute": benchmark_imputation}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    for name in ("model", "train", "holdout"):
        parser.add_argument(name)
    parser.add_argument("conditions", nargs="*")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--rows", type=int, default=100_000, help="rows to sample, or the maximum of held-out rows")
    parser.add_argument("--pick", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train = read_table(arguments.train)
    holdout = read_table(arguments.holdout)
    if arguments.pick:
        frequency_range = SUBGROUP_FREQUENCY_RANGES[arguments.benchmark]
        arguments.conditions += sample_subgroups(train, frequency_range, arguments.pick, arguments.seed)
    model = Synthesizer.load(arguments.model, quiet=True, compute={"device": "cpu"})
    BENCHMARKS[arguments.benchmark](BenchmarkInputs(model, train, holdout), arguments)


if __name__ == "__main__":
    main()
