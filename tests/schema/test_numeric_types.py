"""Magnitudes, notation, quantization grids and missing-value codes of numeric columns."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

ROW_COUNT = 1000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scale", [1e-290, 1e-40, 1e-13, 1e18, 1e40, 1e290])
def test_distribution_is_preserved_at_any_magnitude(fit_table, rng, scale):
    real = rng.normal(9, 0.6, ROW_COUNT) * scale
    synthetic = fit_table({"x": real, "y": rng.normal(size=ROW_COUNT)}).sample_independent_rows().x
    assert ks_2samp(real, synthetic).statistic < 0.04
    assert synthetic.nunique() > 3000
    assert np.sort(real)[4] < synthetic.min() < synthetic.max() < np.sort(real)[-5]
    assert not np.isin([synthetic.min(), synthetic.max()], real).any()


def test_string_p_values_preserve_notation_and_precision(fit_table, rng):
    real = pd.Series(10 ** -rng.uniform(0, 60, ROW_COUNT)).map("{:.2e}".format)
    synthetic = fit_table({"p_value": real}).sample_independent_rows().p_value
    assert ks_2samp(real.astype(float), synthetic.astype(float)).statistic < 0.04
    assert synthetic.str.len().max() <= 11


def test_tiny_sum_is_not_rounded_to_zero(fit_table, rng):
    first, second = rng.uniform(1, 9, (2, ROW_COUNT)) * 1e-13
    schema = "rules: [{rule: sum, column: total, of: [first, second]}]"
    synthetic = fit_table({"first": first, "second": second, "total": first + second}, schema).sample_independent_rows()
    np.testing.assert_allclose(synthetic.total, synthetic["first"] + synthetic.second, rtol=1e-9)


@pytest.mark.parametrize(("step", "offset"), [(5, 0), (15, 0), (0.25, 0), (0.05, 0), (250, 0), (1, 0.5), (1 / 3, 0)])
@pytest.mark.parametrize("row_count", [200, 2000])
def test_long_tailed_values_stay_on_quantization_grid(fit_table, rng, step, offset, row_count):
    real = offset + step * np.rint(rng.lognormal(3, 1.2, row_count))
    synthetic = fit_table({"dose_amount": real.round(12)}).sample_independent_rows().dose_amount
    multiples = (synthetic - offset) / step
    np.testing.assert_allclose(multiples, np.rint(multiples), atol=1e-9)
    assert ks_2samp(real.round(9), synthetic.round(9)).statistic < 0.06


@pytest.mark.parametrize("codes", [[999], [-1], [-99], [999.9], [-9, 998, 999]])
@pytest.mark.parametrize("dtype", [float, str])
def test_missing_codes_are_not_interpolated(fit_table, rng, codes, dtype):
    measured = rng.normal(75, 12, ROW_COUNT).round(1)
    real = np.where(rng.random(ROW_COUNT) < 0.15, rng.choice(codes, ROW_COUNT), measured)
    fitted = fit_table({"weight": real.astype(dtype)})
    assert fitted.schema.columns["weight"].missing == codes
    synthetic = fitted.sample_independent_rows().weight.astype(float)
    assert synthetic.isin(codes).mean() == pytest.approx(np.isin(real, codes).mean(), abs=0.02)
    assert synthetic[~synthetic.isin(codes)].between(measured.min(), measured.max()).all()


@pytest.mark.parametrize("point_mass", [-500, 12345])
def test_distant_point_mass_is_not_interpolated(fit_table, rng, point_mass):
    measured = rng.normal(75, 12, 300).round(2)
    synthetic = (
        fit_table({"weight": np.where(rng.random(300) < 0.2, point_mass, measured)}).sample_independent_rows().weight
    )
    assert synthetic[synthetic != point_mass].between(measured.min(), measured.max()).all()


def test_in_range_values_are_not_missing_codes(fit_table, rng):
    columns = {
        "sedation_score": rng.integers(-5, 5, ROW_COUNT),
        "saturation": rng.integers(85, 100, ROW_COUNT),
        "base_excess": rng.normal(0, 3, ROW_COUNT).round(),
        "high_saturation": rng.integers(92, 100, ROW_COUNT),
        "study_day": rng.choice([-7, 1, 14, 28, 56], ROW_COUNT),
        "age": rng.integers(60, 100, ROW_COUNT),
    }
    assert [column_type.missing for column_type in fit_table(columns).schema.columns.values()] == [None] * len(columns)
