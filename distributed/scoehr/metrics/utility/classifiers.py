"""Metrics that train classifiers: detection, train-on-synthetic test-on-real, and synthetic ranking agreement."""

import warnings

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.base import BaseEstimator
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from scoehr.metrics.data.analysis import Analysis
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import (
    MatrixFeature,
    build_feature_matrix,
    build_tree_feature_matrix,
    list_matrix_features,
)
from scoehr.metrics.data.target import BinaryTarget

RANKING_FEATURE_COUNT = 30
"""The number of features that the classifiers of the ranking agreement are trained on."""
Z_95 = 1.96
"""The half-width of a 95% normal confidence interval, in standard errors."""
MIN_ROWS_PER_CLASS = 5
MIN_DETECTION_ROW_COUNT = 30

_DETECTION_ENSEMBLE_SIZE = 3
_DETECTION_FOLD_COUNT = 3
_SINGLE_FOLD_ROW_COUNT = 3_000
"""With at least this many rows per table, detection is tested on one fold. Smaller tables need every row tested."""
_LARGE_TRAINING_ROW_COUNT = 4_000
"""Above this row count, boosting uses more and larger trees, and early stopping."""
_RANKING_FOLD_COUNT = 10
_RANKING_TEST_FOLD_COUNT = 3
_MIN_FEATURE_VARIANCE = 1e-12
_MIN_STANDARDIZATION_SCALE = 1e-3


def compute_auc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> dict[str, float]:
    """Return the area under the ROC curve of `positive_scores` against `negative_scores`, with ties counted as half.

    Returns:
        The AUC as `value`, and DeLong's 95% confidence interval as `low` and `high`.
    """
    positive_count = len(positive_scores)
    negative_count = len(negative_scores)
    if min(positive_count, negative_count) < 2:
        raise UndefinedMetricError("the test rows have only one class, or a single row of the other")
    pooled_ranks = rankdata(np.concatenate([positive_scores, negative_scores]))
    # DeLong's placement values: the fraction of the other class that each score exceeds.
    positive_placements = (pooled_ranks[:positive_count] - rankdata(positive_scores)) / negative_count
    negative_placements = (pooled_ranks[positive_count:] - rankdata(negative_scores)) / positive_count
    variance = positive_placements.var(ddof=1) / positive_count + negative_placements.var(ddof=1) / negative_count
    margin = Z_95 * np.sqrt(variance)
    auc = float(positive_placements.mean())
    return {"value": auc, "low": max(auc - margin, 0.0), "high": min(auc + margin, 1.0)}


def _assign_patient_folds(patient_ids: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's fold, grouped by patient, because a model would recognize a patient's other visits."""
    patient_indices = np.unique(patient_ids, return_inverse=True)[1]
    return rng.permutation(patient_indices.max(initial=0) + 1)[patient_indices] % fold_count


def _require_both_classes(labels: np.ndarray) -> None:
    if np.bincount(labels, minlength=2).min() < MIN_ROWS_PER_CLASS:
        raise UndefinedMetricError(f"the rows have only one class, or fewer than {MIN_ROWS_PER_CLASS} of the other")


def _fit_predict_boosted_trees(
    train_features: np.ndarray,
    train_labels: np.ndarray,
    test_features: np.ndarray,
    is_categorical: list[bool],
    seed: int,
) -> np.ndarray:
    """Fit gradient-boosted trees, and return their decision scores for `test_features`."""
    _require_both_classes(train_labels)
    is_missing = np.isnan(train_features)
    is_varying = np.fmax.reduce(train_features) > np.fmin.reduce(train_features)
    is_varying |= is_missing.any(axis=0) & ~is_missing.all(axis=0)
    if not is_varying.any():
        return np.zeros(len(test_features))
    is_large = len(train_features) > _LARGE_TRAINING_ROW_COUNT
    model = HistGradientBoostingClassifier(
        learning_rate=0.15,
        max_iter=100 if is_large else 40,
        max_leaf_nodes=31 if is_large else 12,
        l2_regularization=1.0,
        categorical_features=np.array(is_categorical)[is_varying],
        early_stopping=is_large,
        n_iter_no_change=15,
        random_state=seed,
    )
    model.fit(train_features[:, is_varying], train_labels)
    return model.decision_function(test_features[:, is_varying])


def compute_detection_auc(real: EncodedTable, other: EncodedTable, seed: int) -> dict[str, float]:
    """Run a classifier two-sample test with gradient-boosted trees and cross-validation grouped by patient.

    Args:
        real: Real rows. The longer of the two tables is truncated to the length of the shorter.
        other: The rows to distinguish from `real`.
        seed: The seed of the folds and the trees.

    Returns:
        The result of `compute_auc`. An AUC of 0.5 means that the tables are indistinguishable.
    """
    row_count = min(len(real), len(other))
    if row_count < MIN_DETECTION_ROW_COUNT:
        raise UndefinedMetricError(f"it needs at least {MIN_DETECTION_ROW_COUNT} rows in each table")
    tables = [real.take_first_rows(row_count), other.take_first_rows(row_count)]
    rng = np.random.default_rng(seed)
    features, is_categorical = build_tree_feature_matrix(EncodedTable.concatenate_tables(tables))
    is_real = np.repeat([True, False], row_count)
    folds = np.concatenate([_assign_patient_folds(table.patient_ids, _DETECTION_FOLD_COUNT, rng) for table in tables])
    tested_fold_count = _DETECTION_FOLD_COUNT if row_count < _SINGLE_FOLD_ROW_COUNT else 1
    scores = np.full(2 * row_count, np.nan)
    for fold_index in range(tested_fold_count):
        is_test = folds == fold_index
        scores[is_test] = _fit_predict_boosted_trees(
            features[~is_test], is_real[~is_test], features[is_test], is_categorical, seed
        )
    has_score = ~np.isnan(scores)
    return compute_auc(scores[has_score & is_real], scores[has_score & ~is_real])


def compute_validation_detection_auc(
    train: EncodedTable, validation: EncodedTable, synthetic: EncodedTable, seed: int
) -> float:
    """Return a detection AUC with a lower variance than that of `compute_detection_auc`, for ranking models.

    The classifiers are fitted on the generator's training rows, which outnumber the validation rows, and are averaged
    over several synthetic subsamples. They are tested on all validation rows against unseen synthetic patients, so
    copying the training rows cannot bring the AUC below 0.5.

    Args:
        train: The real rows that the generator was trained on.
        validation: Other patients' rows.
        synthetic: The generator's sample, ideally several times as long as `train`.
        seed: The seed of the subsamples and the trees.
    """
    if min(len(validation), len(synthetic) // 2) < MIN_DETECTION_ROW_COUNT:
        raise UndefinedMetricError(f"it needs at least {MIN_DETECTION_ROW_COUNT} rows in each table")
    rng = np.random.default_rng(seed)
    is_test = _assign_patient_folds(synthetic.patient_ids, _DETECTION_FOLD_COUNT, rng) == 0
    synthetic_train = synthetic.take_rows(np.flatnonzero(~is_test))
    test_rows = EncodedTable.concatenate_tables([validation, synthetic.take_rows(np.flatnonzero(is_test))])
    test_features, is_categorical = build_tree_feature_matrix(test_rows)
    row_count = min(len(train), len(synthetic_train))
    is_real = np.repeat([True, False], row_count)
    scores = np.zeros(len(test_rows))
    for _ in range(_DETECTION_ENSEMBLE_SIZE):
        tables = [train.sample_rows(row_count, rng), synthetic_train.sample_rows(row_count, rng)]
        features, _ = build_tree_feature_matrix(EncodedTable.concatenate_tables(tables))
        scores += _fit_predict_boosted_trees(features, is_real, test_features, is_categorical, seed)
    return compute_auc(scores[: len(validation)], scores[len(validation) :])["value"]


def compute_prediction_auc(
    target: BinaryTarget, real: EncodedTable, other: EncodedTable, seed: int
) -> dict[str, float]:
    """Return the train-on-synthetic, test-on-real (TSTR) AUC of gradient-boosted trees, as in `compute_auc`.

    Args:
        target: The outcome to predict. Rows in which it is missing are ignored.
        real: The test rows.
        other: The training rows.
        seed: The seed of the trees.
    """
    train_table, train_labels = target.extract_labeled_rows(other)
    test_table, test_labels = target.extract_labeled_rows(real)
    _require_both_classes(test_labels)
    train_features, is_categorical = build_tree_feature_matrix(target.select_predictors(train_table))
    test_features, _ = build_tree_feature_matrix(target.select_predictors(test_table))
    scores = _fit_predict_boosted_trees(train_features, train_labels, test_features, is_categorical, seed)
    return compute_auc(scores[test_labels], scores[~test_labels])


def rank_features_by_correlation(analysis: Analysis, table: EncodedTable) -> list[MatrixFeature]:
    """Return the predictors in descending order of absolute correlation with the outcome of `analysis` in `table`."""
    labeled_table, labels = analysis.extract_outcomes(table)
    if not len(labeled_table):
        return []
    matrix: sparse.csr_array = build_feature_matrix(labeled_table).astype(float)
    variances = (matrix * matrix).mean(axis=0) - matrix.mean(axis=0) ** 2
    standard_deviations = np.sqrt(np.maximum(variances, _MIN_FEATURE_VARIANCE))
    unnormalized_correlations = np.abs(matrix.T @ (labels - labels.mean())) / standard_deviations
    features = list_matrix_features(table.columns)
    ranked_features = [features[index] for index in np.argsort(-unnormalized_correlations, kind="stable")]
    outcome_indices = (analysis.outcome_index, analysis.time_index)
    return [feature for feature in ranked_features if feature.column_index not in outcome_indices]


def _create_classifiers(seed: int) -> list[BaseEstimator]:
    """Create eight classifiers. They are small, because an evaluation fits each of them twenty times."""
    return [
        LogisticRegression(max_iter=50),
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1),
        GaussianNB(var_smoothing=1e-3),
        BernoulliNB(),
        KNeighborsClassifier(9, algorithm="brute"),
        DecisionTreeClassifier(max_depth=5, min_samples_leaf=5, random_state=seed),
        RandomForestClassifier(8, max_depth=7, min_samples_leaf=5, random_state=seed),
        ExtraTreesClassifier(8, max_depth=7, min_samples_leaf=5, random_state=seed),
    ]


def compute_classifier_aucs(
    target: BinaryTarget, features: list[MatrixFeature], table: EncodedTable, seed: int
) -> np.ndarray:
    """Return each classifier's test AUC on a 70:30 split by patient, shape (classifier_count,).

    Args:
        target: The outcome to predict.
        features: The predictors.
        table: The rows to split.
        seed: The seed of the split and the classifiers.
    """
    labeled_table, labels = target.extract_labeled_rows(table)
    folds = _assign_patient_folds(labeled_table.patient_ids, _RANKING_FOLD_COUNT, np.random.default_rng(seed))
    is_test = folds < _RANKING_TEST_FOLD_COUNT
    train_labels = labels[~is_test]
    test_labels = labels[is_test]
    _require_both_classes(train_labels)
    matrix = build_feature_matrix(labeled_table, features).toarray()
    train_matrix = matrix[~is_test]
    if not np.ptp(train_matrix, axis=0).any():
        raise UndefinedMetricError("every predictor is constant")
    scales = np.maximum(train_matrix.std(axis=0), _MIN_STANDARDIZATION_SCALE)
    standardized_matrix = (matrix - train_matrix.mean(axis=0)) / scales
    with warnings.catch_warnings(action="ignore"):  # A model that has not converged can still be ranked.
        scores_per_model = [
            model.fit(standardized_matrix[~is_test], train_labels).predict_proba(standardized_matrix[is_test])[:, 1]
            for model in _create_classifiers(seed)
        ]
    return np.array([compute_auc(scores[test_labels], scores[~test_labels])["value"] for scores in scores_per_model])


def compute_ranking_agreement(real_aucs: np.ndarray, other_aucs: np.ndarray) -> float:
    """Return the synthetic ranking agreement (SRA, the paper's equation 17).

    It is the fraction of classifier pairs that `real_aucs` and `other_aucs` put in the same strict order.
    """
    if not np.ptp(real_aucs):
        raise UndefinedMetricError("all classifiers tie on the real rows, so there is no reference ranking")
    is_concordant = np.subtract.outer(real_aucs, real_aucs) * np.subtract.outer(other_aucs, other_aucs) > 0
    classifier_count = len(real_aucs)
    return float(is_concordant.sum() / (classifier_count * (classifier_count - 1)))
