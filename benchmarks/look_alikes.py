"""Find rows that resemble repeated visits of one patient, in a table that has no patient key.

python benchmarks/look_alikes.py TRAIN HOLDOUT SYNTHETIC

A detection classifier can recognize a held-out patient from their other visits, which no generator should be able to
match. This prints its AUC with cross-validation folds by row and by group of similar rows, and the fraction of rows
that are similar to a training row.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from scoehr.io.files import read_table
from scoehr.metrics.data.context import encode_real_tables
from scoehr.metrics.utility.classifiers import compute_detection_auc
from scoehr.schema_inference.infer import infer_schema

MIN_SHARED_NATS = 20
"""The minimum total self-information of the flags that are set in both of two similar rows."""
MIN_JACCARD_INDEX = 0.6
"""The minimum Jaccard index of two similar rows' set flags, weighted by self-information."""
BLOCK_ROW_COUNT = 1000
MIN_PATIENT_COUNT = 5
SEED_COUNT = 3


def find_similar_rows(train: pa.Table, queries: pa.Table, references: pa.Table) -> sparse.csr_array:
    """Return a boolean matrix of similar pairs, shape (query_count, reference_count).

    Args:
        train: The table from which the binary columns and their frequencies are taken.
        queries: The rows along the first axis.
        references: The rows along the second axis.
    """
    train_frame = train.to_pandas()
    modes = train_frame.loc[:, train_frame.nunique() == 2].mode().iloc[0]

    def encode_flags(frame: pd.DataFrame) -> np.ndarray:
        return (frame[modes.index] != modes).to_numpy(np.float32)

    information = -np.log(encode_flags(train_frame).mean(0))
    reference_flags = encode_flags(references.to_pandas()).T.copy()
    weighted_query_flags = sparse.csr_array(encode_flags(queries.to_pandas()) * information)
    blocks = []
    for start in range(0, len(queries), BLOCK_ROW_COUNT):
        block = weighted_query_flags[start : start + BLOCK_ROW_COUNT]
        intersection = block @ reference_flags
        union = block.sum(1)[:, None] + information @ reference_flags - intersection
        is_similar = (intersection >= MIN_SHARED_NATS) & (intersection >= MIN_JACCARD_INDEX * union)
        blocks.append(sparse.csr_array(is_similar))
    return sparse.vstack(blocks, format="csr")


def infer_patient_ids(train: pa.Table, table: pa.Table) -> np.ndarray:
    """Label the connected components of similar rows of `table`, using the flag frequencies of `train`."""
    return connected_components(find_similar_rows(train, table, table), directed=False)[1]


def main() -> None:
    train, holdout, synthetic = map(read_table, sys.argv[1:])
    tables = {"Held-out": holdout, "Synthetic": synthetic[: len(holdout)]}
    encoder, (_, encoded_holdout) = encode_real_tables(infer_schema(train), [train, holdout], MIN_PATIENT_COUNT)
    encoded_tables = [encoded_holdout, encoder(tables["Synthetic"], 0)]
    grouped_tables = []
    for (name, table), encoded in zip(tables.items(), encoded_tables, strict=True):
        patient_ids = infer_patient_ids(train, table)
        grouped_tables.append(replace(encoded, patient_ids=patient_ids))
        has_match_in_table = np.bincount(patient_ids)[patient_ids] > 1
        has_match_in_train = find_similar_rows(train, table, train).sum(1) > 0
        print(
            f"{name} rows similar to another row of the same table: {has_match_in_table.mean():.1%};"
            f" to a training row: {has_match_in_train.mean():.1%}"
        )
    for fold_unit, pair in {"row": encoded_tables, "group": grouped_tables}.items():
        aucs = [compute_detection_auc(*pair, seed)["value"] for seed in range(SEED_COUNT)]
        print(f"Detection AUC, folds by {fold_unit}: {np.mean(aucs):.3f}")


if __name__ == "__main__":
    main()
