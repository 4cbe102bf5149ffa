"""Regression coefficients in generated rows equal the real ones, even if the networks have learned nothing."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

from scoehr import ScoehrError, Synthesizer
from tiny import TINY

ROW_COUNT = 1000
SAMPLE_ROW_COUNT = 16_000
UNTRAINED = TINY | {"autoencoder": TINY["autoencoder"] | {"steps": 1}, "score": TINY["score"] | {"steps": 1}}


def simulate_predictors(rng):
    age = rng.normal(60, 10, ROW_COUNT)
    return pd.DataFrame(
        {
            "age": age.round(),
            "lactate": np.exp(0.03 * (age - 60) + rng.normal(0, 0.5, ROW_COUNT)).round(2),
            "treated": rng.binomial(1, expit(0.05 * (60 - age))),
            "smoker": rng.binomial(1, 0.4, ROW_COUNT),
            "stage": rng.choice(["I", "II", "III"], ROW_COUNT),
        }
    )


def fit_and_sample(table, **settings):
    return Synthesizer(UNTRAINED, quiet=True, seed=0, **settings).fit(table).sample(SAMPLE_ROW_COUNT, seed=0)


def compute_errors(fit_model, real, synthetic):
    """Return each coefficient's error, in standard errors of the real estimate."""
    real_fit = fit_model(real)
    errors = np.asarray(fit_model(synthetic).params - real_fit.params) / np.asarray(real_fit.bse)
    return np.abs(errors)


def test_significant_effects_are_kept_without_a_declared_analysis():
    rng = np.random.default_rng(0)
    table = simulate_predictors(rng)
    predictor = 0.06 * (table.age - 60) + 0.6 * table.lactate - table.treated + (table.stage == "III") - 1
    table["died"] = rng.binomial(1, expit(predictor))

    def fit_model(rows):
        return smf.logit("died ~ age + lactate + treated + I(stage == 'III')", rows).fit(disp=False)

    assert compute_errors(fit_model, table, fit_and_sample(table)).max() < 1


def test_declared_analysis_keeps_weak_effects_an_interaction_and_a_u_shape():
    rng = np.random.default_rng(1)
    table = simulate_predictors(rng)
    predictor = 0.004 * (table.age - 60) ** 2 + 0.1 * table.lactate + 0.8 * table.treated * table.smoker
    table["score"] = (predictor + rng.normal(size=ROW_COUNT)).round(2)
    synthetic = fit_and_sample(table, target="score", covariates=["age", "lactate", "treated", "smoker", "stage"])

    def fit_model(rows):
        return smf.ols("score ~ age + I(age ** 2) + lactate + treated * smoker + stage", rows).fit()

    assert compute_errors(fit_model, table, synthetic).max() < 1.3


def test_strong_u_shape_is_kept_without_a_declared_analysis():
    rng = np.random.default_rng(2)
    sodium = rng.normal(size=ROW_COUNT)
    table = pd.DataFrame({"stay": 0.5 * sodium**2 + rng.normal(size=ROW_COUNT), "sodium": sodium}).round(2)
    coefficients = smf.ols("stay ~ sodium + I(sodium ** 2)", fit_and_sample(table)).fit().params
    assert coefficients.iloc[-1] == pytest.approx(0.5, abs=0.1)


def test_declared_survival_analysis_keeps_hazard_ratios():
    rng = np.random.default_rng(3)
    table = simulate_predictors(rng)
    event_days = 900 * rng.exponential(size=ROW_COUNT) / np.exp(0.06 * (table.age - 60) - 0.5 * table.treated)
    censoring_days = rng.uniform(100, 3000, ROW_COUNT)
    table["days"] = np.ceil(np.minimum(event_days, censoring_days))
    table["died"] = (event_days < censoring_days).astype(int)
    covariates = ["age", "treated", "smoker"]

    def fit_model(rows):
        return sm.PHReg(rows["days"], rows[covariates].astype(float), status=rows["died"]).fit()

    synthetic = fit_and_sample(table, target="died", time="days", covariates=covariates)
    assert compute_errors(fit_model, table, synthetic[:8000]).max() < 1.3


def test_effect_of_a_number_with_missing_values_is_kept():
    rng = np.random.default_rng(4)
    table = simulate_predictors(rng)
    table["died"] = rng.binomial(1, expit(1.2 * table.lactate - 2))
    table.loc[rng.random(ROW_COUNT) < 0.4, "lactate"] = np.nan

    def fit_model(rows):
        return smf.logit("died ~ lactate", rows).fit(disp=False)

    assert compute_errors(fit_model, table, fit_and_sample(table)).max() < 1


def test_effect_of_a_group_that_is_computed_from_a_number_is_kept():
    rng = np.random.default_rng(9)
    table = simulate_predictors(rng)
    table["age_group"] = pd.cut(table.age, [0, 55, 65, 200], labels=["young", "middle", "old"]).astype(str)
    table["died"] = rng.binomial(1, expit(1.5 * (table.age_group == "old") - 0.8 * (table.age_group == "middle") - 1))

    def fit_model(rows):
        return smf.logit("died ~ age_group", rows).fit(disp=False)

    assert compute_errors(fit_model, table, fit_and_sample(table)).max() < 1


def test_chance_associations_are_mostly_not_reproduced():
    rng = np.random.default_rng(5)
    table = pd.DataFrame(rng.normal(size=(300, 40)).round(2)).add_prefix("lab_")
    pairs = np.triu_indices(table.shape[1], 1)
    real = table.corr().to_numpy()[pairs]
    synthetic = fit_and_sample(table).corr().to_numpy()[pairs]
    is_insignificant = np.abs(real) * np.sqrt(len(table)) < 2
    slope = np.polyfit(real[is_insignificant], synthetic[is_insignificant], 1)[0]
    assert abs(slope) < 0.15


def test_pair_that_few_patients_share_is_not_matched():
    rng = np.random.default_rng(6)
    table = simulate_predictors(rng)
    table["hiv"] = np.isin(np.arange(ROW_COUNT), range(12)).astype(int)
    table["transplant"] = np.isin(np.arange(ROW_COUNT), range(8, 20)).astype(int)
    synthetic = fit_and_sample(table)
    assert synthetic.transplant[synthetic.hiv == 1].mean() < 0.1  # The real fraction is 4 of 12.


def test_saved_model_gives_the_same_rows(tmp_path):
    table = simulate_predictors(np.random.default_rng(7))
    synthesizer = Synthesizer(UNTRAINED, quiet=True, target="treated", covariates=["age", "smoker"]).fit(table)
    assert len(synthesizer.artifact.load_model().association_correction.columns)
    synthesizer.save(tmp_path / "model")
    expected = synthesizer.sample(200, seed=1)
    pd.testing.assert_frame_equal(Synthesizer.load(tmp_path / "model", quiet=True).sample(200, seed=1), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "outcome"}, "--target.*'outcome'"),
        ({"target": "treated", "covariates": ["weight"]}, "--covariates.*'weight'"),
        ({"target": "treated", "time": "patient_id"}, "--time.*'patient_id'.*withheld"),
        ({"time": "age"}, "need a `target`"),
    ],
)
def test_invalid_analysis_is_refused(settings, message):
    table = simulate_predictors(np.random.default_rng(8)).assign(patient_id=np.arange(ROW_COUNT) + 100_000)
    with pytest.raises(ScoehrError, match=message):
        Synthesizer(UNTRAINED, quiet=True, **settings).fit(table)
