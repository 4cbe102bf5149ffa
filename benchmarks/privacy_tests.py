"""Estimate the false positive rate and the power of the privacy tests over repeated random splits.

    python benchmarks/privacy_tests.py DATA [--patients N] [--splits N] [--leak-splits N]

Each split assigns the patients to training (40%), holdout (20%) and fresh (40%) tables. Fresh real rows should pass.
"""

import argparse
from collections import Counter

import numpy as np
import pyarrow as pa

from scoehr.io.files import read_table
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.suite import compute_privacy_metrics
from scoehr.schema_inference.infer import infer_schema


def replace_random_cells(table: pa.Table, fraction: float, rng: np.random.Generator) -> pa.Table:
    """Return a copy of `table` in which `fraction` of the cells come from other rows, chosen with `rng`."""
    row_indices = np.arange(len(table))
    return pa.table(
        {
            name: table[name].take(
                np.where(rng.random(len(row_indices)) < fraction, rng.permutation(row_indices), row_indices)
            )
            for name in table.column_names
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--patients", type=int, default=2_500)
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--leak-splits", type=int, default=10)
    arguments = parser.parse_args()
    table = read_table(arguments.data)
    schema = infer_schema(table)
    rng = np.random.default_rng(0)
    patient_keys = schema.compute_patient_ids(table)
    patient_indices = np.arange(len(table)) if patient_keys is None else np.unique(patient_keys, return_inverse=True)[1]
    patient_count = min(arguments.patients, patient_indices.max() + 1)
    run_counts = Counter()
    flagged_counts = Counter()
    significant_counts = Counter()
    for split in range(arguments.splits):
        split_positions = rng.permutation(patient_indices.max() + 1)[patient_indices] / patient_count
        train, holdout, fresh = (
            table.take(rng.permutation(np.flatnonzero((low <= split_positions) & (split_positions < high))))
            for low, high in ((0, 0.4), (0.4, 0.6), (0.6, 1))
        )
        cases = {"fresh real rows": fresh}
        if split < arguments.leak_splits:
            copied_rows = train.slice(0, len(fresh) // 20)
            cases["a copy"] = train
            cases["a copy with 10% of its cells replaced"] = replace_random_cells(train, 0.1, rng)
            cases["5% copied rows"] = pa.concat_tables([copied_rows, fresh.slice(len(copied_rows))])
            cases["5% copied rows, 10% of their cells replaced"] = pa.concat_tables(
                [replace_random_cells(copied_rows, 0.1, rng), fresh.slice(len(copied_rows))]
            )
        for name, synthetic in cases.items():
            # Identifier columns are dropped, because they would make a copy trivial to detect.
            source = PartitionedTable.from_data(synthetic.select(list(schema.modeled_columns)))
            context = EvaluationContext.from_data(source, train, holdout, schema, seed=split)
            result = compute_privacy_metrics(source, context)
            run_counts[name] += 1
            flagged_counts[name] += result["flagged"] is True
            significant_counts[name] += any(test.get("beyond_chance") for test in result["tests"].values())
    print(f"{arguments.data}: {result['patients_a_side']} patients per group")
    for name, count in run_counts.items():
        print(f"{name:48}flagged {flagged_counts[name]} of {count}; significant in {significant_counts[name]}")


if __name__ == "__main__":
    main()
