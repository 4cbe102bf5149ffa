"""The combining rule's coverage, and its input formats."""

import numpy as np
import pandas as pd
import pytest

from scoehr import ScoehrError, combine_estimates


@pytest.mark.parametrize(("dataset_count", "synthetic_row_count"), [(1, 100), (5, 100), (3, 1000), (4, 40)])
def test_intervals_cover_the_population_mean(dataset_count, synthetic_row_count):
    """Each term is a replicate, in which a normal model is fitted to 100 real values and then sampled."""
    rng = np.random.default_rng(0)
    real = rng.normal(size=(100, 2000))
    synthetic = rng.normal(real.mean(0), real.std(0, ddof=1), (dataset_count, synthetic_row_count, 2000))
    errors = synthetic.std(1, ddof=1) / np.sqrt(synthetic_row_count)
    result = combine_estimates(synthetic.mean(1), errors, real_rows=100, synthetic_rows=synthetic_row_count)
    is_covered = (result["lower"] <= 0) & (result["upper"] >= 0)
    assert is_covered.mean() == pytest.approx(0.95, abs=0.02)
    assert (is_covered == (result["p_value"] >= 0.05)).all()


def test_terms_are_aligned_by_name():
    estimates = [pd.Series({"age": 1.0, "sex": 10.0}), pd.Series({"sex": 20.0, "age": 3.0})]
    errors = [{"sex": 2.0, "age": 0.2}] * 2
    result = combine_estimates(estimates, errors, real_rows=200, synthetic_rows=100)
    assert result["estimate"].to_dict() == {"age": 2, "sex": 15}
    assert result["standard_error"].to_dict() == pytest.approx({"age": 0.2, "sex": 2})


@pytest.mark.parametrize(
    ("estimates", "errors", "message"),
    [
        ([], [], "at least one dataset"),
        ([1, 2], [1], "same datasets"),
        ([1, 2], [1, 0], "positive"),
        ([{"a": 1, "b": 1}, {"a": 1}], [{"a": 1, "b": 1}] * 2, "term 'b'"),
    ],
)
def test_invalid_input_is_refused(estimates, errors, message):
    with pytest.raises(ScoehrError, match=message):
        combine_estimates(estimates, errors, real_rows=10, synthetic_rows=10)
