"""Each fidelity and utility metric against an analytic value, SciPy or scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance
from sklearn.metrics import roc_auc_score

from scoehr.common.parsed_column import ParsedColumn
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.io.dataframes import convert_frame_to_arrow
from scoehr.metrics.data.analysis import Analysis
from scoehr.metrics.data.context import encode_real_tables
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import (
    SquaredDistanceIndex,
    build_feature_matrix,
    build_record_embeddings,
    build_tree_feature_matrix,
)
from scoehr.metrics.data.target import BinaryTarget
from scoehr.metrics.fidelity import distances
from scoehr.metrics.fidelity.distances import MomentSums, Subsample
from scoehr.metrics.utility import classifiers
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema


def encode_frames(*frames, min_patient_count=1, **type_names):
    tables = [convert_frame_to_arrow(pd.DataFrame(frame)) for frame in frames]
    user_schema = Schema(columns={name: {"kind": type_name} for name, type_name in type_names.items()})
    return encode_real_tables(infer_schema(tables[0], user_schema), tables, min_patient_count)[1]


def build_subsamples(*frames, **options):
    return [Subsample(table) for table in encode_frames(*frames, **options)]


def test_dimensionwise_distance_averages_mean_and_wasserstein_terms():
    real = {"flag": [1, 1, 1, 0], "lab": [0.0, 2.5, 6.5, 10.0]}
    other = {"flag": [1, 0, 0, 0], "lab": [5.5, 4.5, 5.0, 4.0]}
    expected = (0.5 + wasserstein_distance(real["lab"], other["lab"]) / 10) / 2
    assert distances.compute_dimensionwise_distance(*build_subsamples(real, other)) == pytest.approx(expected)


def test_missing_number_gets_median_and_indicator():
    (table,) = encode_frames({"lab": [0.5, 1.5, None, 4.5], "site": ["a", "b", "c", "a"]})
    expected = [[0, 0, 1, 0, 0], [0.25, 0, 0, 1, 0], [0.25, 1, 0, 0, 1], [1, 0, 1, 0, 0]]
    assert build_feature_matrix(table).toarray().tolist() == expected


def test_correlation_difference_matches_pandas():
    rng = np.random.default_rng(0)
    real, other = (pd.DataFrame(rng.normal(size=(200, 3)) @ rng.normal(size=(3, 3)), columns=[*"abc"]) for _ in "12")
    expected = np.linalg.norm(real.corr() - other.corr())
    assert distances.compute_correlation_difference(*build_subsamples(real, other)) == pytest.approx(expected, rel=1e-5)


def test_constant_column_has_zero_correlation():
    real = {"a": [0, 1, 0, 1], "b": [0, 1, 0, 1]}
    other = {"a": [0, 1, 0, 1], "b": [1, 1, 1, 1]}
    assert distances.compute_correlation_difference(*build_subsamples(real, other)) == pytest.approx(2**0.5)


def test_merged_block_moments_match_whole_table():
    matrix = build_feature_matrix(encode_frames(simulate_emergency_visits(300), min_patient_count=5)[0])
    merged = MomentSums.from_matrix(matrix[:100]) + MomentSums.from_matrix(matrix[100:])
    assert merged.compute_correlations() == pytest.approx(np.corrcoef(matrix.toarray().T), abs=1e-6)


def test_log_cluster_score_matches_known_clusters():
    categories = np.array([f"level {number}" for number in range(20)])
    real, other = ({"a": categories.repeat(counts)} for counts in ([3, 1] * 10, [1, 3] * 10))
    assert distances.compute_log_cluster_score(*build_subsamples(real, other, a="category")) == pytest.approx(
        np.log(0.25**2)
    )


def test_ranking_agreement_counts_strictly_concordant_pairs():
    real_aucs = np.array([0.6, 0.7, 0.8])
    assert classifiers.compute_ranking_agreement(real_aucs, np.array([0.6, 0.9, 0.8])) == pytest.approx(2 / 3)
    assert classifiers.compute_ranking_agreement(real_aucs, np.array([0.7, 0.7, 0.6])) == 0


def test_ranking_uses_eight_classifiers_and_both_classes():
    frame = simulate_emergency_visits(400)
    real, constant = encode_frames(frame, frame.assign(admitted=1), min_patient_count=5)
    target = BinaryTarget.parse_expression("admitted", real, list(frame), "--target")
    features = classifiers.rank_features_by_correlation(Analysis("admitted", target.column_index, target), real)[:10]
    assert len(set(classifiers.compute_classifier_aucs(target, features, real, 0))) == 8
    with pytest.raises(UndefinedMetricError, match="one class"):
        classifiers.compute_classifier_aucs(target, features, constant, 0)


def test_auc_matches_scikit_learn_and_bootstrap_interval():
    rng = np.random.default_rng(0)
    positive_scores = rng.normal(1, 1, 200).round()
    negative_scores = rng.normal(0, 1, 300).round()
    labels = np.repeat([1, 0], [200, 300])
    result = classifiers.compute_auc(positive_scores, negative_scores)
    assert result["value"] == pytest.approx(roc_auc_score(labels, np.append(positive_scores, negative_scores)))
    bootstrap_aucs = [
        classifiers.compute_auc(rng.choice(positive_scores, 200), rng.choice(negative_scores, 300))["value"]
        for _ in range(300)
    ]
    assert result["high"] - result["value"] == pytest.approx(1.96 * np.std(bootstrap_aucs), rel=0.15)


def test_detection_reaches_known_auc_of_shifted_flag():
    real, other = encode_frames({"a": np.repeat([1, 0], [800, 200])}, {"a": np.repeat([1, 0], [200, 800])})
    assert classifiers.compute_detection_auc(real, other, 0)["value"] == pytest.approx(0.8, abs=0.02)


def test_detection_finds_shifted_flag_among_bundled_flags():
    rng = np.random.default_rng(0)
    real, other = (pd.DataFrame(rng.random((2000, 200)) < 0.005).add_prefix("dx") for _ in "12")
    other.loc[:1199, "dx7"] = True
    real, _ = encode_frames(real, real)
    assert len(build_tree_feature_matrix(real)[1]) < 20
    parsed = {name: ParsedColumn.from_labels(["0", "1"], other[name].to_numpy(int)) for name in other}
    encoded_other = EncodedTable.from_parsed_columns(real.columns, parsed, real.patient_ids)
    assert classifiers.compute_detection_auc(real, encoded_other, 0)["value"] > 0.75


def test_detection_folds_are_grouped_by_patient():
    frame = simulate_emergency_visits(300)
    real, other = encode_frames(
        *(half.loc[half.index.repeat(5)] for half in (frame[:150], frame[150:])), min_patient_count=5
    )
    assert classifiers.compute_detection_auc(real, other, 0)["value"] < 0.65


def test_prediction_ignores_rows_with_missing_target():
    predictor = np.tile([0, 1], 100)
    partial_labels = np.where(np.arange(200) < 40, np.nan, predictor)
    real, inverted = encode_frames({"x": predictor, "y": partial_labels}, {"x": predictor, "y": 1.0 - predictor})
    target = BinaryTarget.parse_expression("y", real, ["x", "y"], "--target")
    assert classifiers.compute_prediction_auc(target, real, real, 0)["value"] == 1
    assert classifiers.compute_prediction_auc(target, real, inverted, 0)["value"] == 0


def test_code_metrics_match_known_values():
    real = {"code": ["a"] * 296 + [*"bcde"], "f": [1] * 300, "g": [1, 0] * 150}
    other = {"code": ["a"] * 299 + ["b"], "f": [1, 0] * 150, "g": [1, 0] * 150}
    subsamples = build_subsamples(real, other)
    assert distances.compute_rare_code_coverage(*subsamples) == 0.25
    assert distances.compute_mean_codes_per_row(*subsamples) == 1
    assert distances.compute_code_count_distance(*subsamples) == 0.5


def test_code_list_encoding_ignores_code_order():
    real, same, other = build_subsamples(
        {"dx": ["A;B", "B", None]}, {"dx": ["B;A", "B", None]}, {"dx": ["A", "A", "B"]}, dx="code_list"
    )
    assert [column.name for column in real.encoded_table.columns] == ["dx (number of codes)", "dx: A", "dx: B"]
    assert distances.compute_dimensionwise_distance(real, same) == 0
    assert distances.compute_dimensionwise_distance(real, other) == pytest.approx(1 / 3)


def test_squared_distances_equal_scipy_exactly():
    first, second = encode_frames(
        simulate_emergency_visits(150, 1), simulate_emergency_visits(400, 2), min_patient_count=2
    )
    batches = SquaredDistanceIndex.from_encoded_table(second).iterate_distance_batches(first)
    squared_distances = np.vstack([batch_distances for _, batch_distances in batches])
    expected = cdist(build_record_embeddings(first).toarray(), build_record_embeddings(second).toarray(), "sqeuclidean")
    assert (squared_distances == expected).all()
