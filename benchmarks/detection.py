"""The detection AUC that the benchmarks report: the report's classifier, on one subsample."""

import numpy as np

from scoehr.io.loading import TableSource, load_table
from scoehr.io.partitions import PartitionedTable
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.utility.classifiers import compute_detection_auc
from scoehr.metrics.utility.tasks import MAX_SUBSAMPLE_ROW_COUNT
from scoehr.schema.table_schema import SchemaSource


def measure_detection(
    synthetic: TableSource, train: TableSource, holdout: TableSource, schema: SchemaSource = None
) -> float:
    """Return the AUC with which boosted trees tell `synthetic` from `holdout`, as `train` and `schema` encode them."""
    table = load_table(synthetic)
    context = EvaluationContext.from_data(PartitionedTable.from_data(table), train, holdout, schema)
    rng = np.random.default_rng(0)
    real_rows = context.holdout.sample_rows(MAX_SUBSAMPLE_ROW_COUNT, rng)
    synthetic_rows = context.encoder(table, 0).sample_rows(MAX_SUBSAMPLE_ROW_COUNT, rng)
    return compute_detection_auc(real_rows, synthetic_rows, 0)["value"]
