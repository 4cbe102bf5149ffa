"""The user's regression, its Kaplan-Meier curves and Table 1, against direct fits and known coefficients."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import CensoredData, ecdf
from scipy.stats.contingency import odds_ratio

from effect_tables import COVARIATES, create_analysis, encode_frames, simulate_trial
from scoehr.evaluation import evaluate
from scoehr.metrics.data.encoded_table import UndefinedMetricError
from scoehr.metrics.utility import regression_fit
from scoehr.metrics.utility.regression import compare_regressions, compute_interval_overlap
from scoehr.metrics.utility.regression_terms import select_covariates
from scoehr.metrics.utility.survival_curves import compare_survival_curves

TRAIN = simulate_trial(800, 0)
HOLDOUT = simulate_trial(300, 1)
TERM_NAMES = ["arm = low, against control", "arm = high, against control", "age, per 10 units", "marker, per 1 unit"]
OUTCOMES = [("relapse", None), ("score", None), ("died", "days")]


def compare_frames(train, synthetic, target, time=None, covariates=COVARIATES, holdout=None, patient_key=None):
    holdout = train if holdout is None else holdout
    tables = encode_frames(train, holdout, synthetic, patient_key=patient_key)
    analysis = create_analysis(tables[0], target, time, covariates)
    tables_by_group = dict(zip(("train", "real", "synthetic"), tables, strict=True))
    return compare_regressions(analysis, analysis.covariate_indices, tables_by_group, 5)


def get_estimates(result, group):
    return np.array([list(term[group].values()) for term in result["terms"]])


@pytest.mark.parametrize(("target", "time"), OUTCOMES)
def test_estimates_equal_direct_complete_case_fit(target, time):
    train = TRAIN.assign(marker=TRAIN["marker"].mask(TRAIN.index % 9 == 0))
    cases = train.dropna().assign(low=train["arm"].eq("low") * 1, high=train["arm"].eq("high") * 1)
    formula = f"{time or target} ~ low + high + I(age / 10) + marker"
    if time:
        fit = smf.phreg(formula, cases, status="died", ties="efron").fit()
    else:
        fit = smf.ols(formula, cases).fit() if target == "score" else smf.logit(formula, cases).fit(disp=False)
    expected = np.array(fit.params)[-4:, None] + np.outer(np.array(fit.bse)[-4:], [0, -1.96, 1.96])
    result = compare_frames(train, train, target, time)
    assert [term["term"] for term in result["terms"]] == TERM_NAMES
    assert get_estimates(result, "train") == pytest.approx(expected if target == "score" else np.exp(expected), 1e-4)
    assert result["synthetic"] == {"overlap": 1, "same_direction": 1, "same_conclusion": 1}


def test_odds_ratio_matches_contingency_table():
    def build_table(*counts):
        return pd.DataFrame({"x": np.repeat([1, 1, 0, 0], counts), "y": np.repeat([1, 0, 1, 0], counts)})

    result = compare_frames(build_table(30, 20, 25, 75), build_table(20, 30, 75, 25), "y", covariates=["x"])
    expected_interval = odds_ratio([[30, 20], [25, 75]], kind="sample").confidence_interval()
    assert get_estimates(result, "train")[0] == pytest.approx([4.5, *expected_interval], rel=1e-3)
    assert result["synthetic"] == {"overlap": 0, "same_direction": 0, "same_conclusion": 0}


def test_interval_overlap_averages_both_fractions():
    assert compute_interval_overlap([0, 4], [3, 5]) == (1 / 4 + 1 / 2) / 2


def test_more_synthetic_rows_do_not_narrow_intervals():
    result = compare_frames(TRAIN, pd.concat([TRAIN] * 9, ignore_index=True), "relapse")
    assert result["synthetic"]["overlap"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("target", "time"), OUTCOMES)
def test_repeated_rows_of_patient_do_not_narrow_intervals(target, time):
    single = TRAIN.assign(patient=[f"P{index:05}" for index in TRAIN.index])
    single.loc[0, ["days", "died"]] = [0, 0]  # censored before the first event
    repeated = pd.concat([single] * 4, ignore_index=True)
    results = [compare_frames(frame, frame, target, time, patient_key="patient") for frame in (single, repeated)]
    single_widths, repeated_widths = (np.diff(get_estimates(result, "train")[:, 1:]) for result in results)
    assert [result["clustered"] for result in results] == [False, True]
    assert repeated_widths == pytest.approx(single_widths, rel=0.15)


@pytest.mark.parametrize(("target", "time"), [("relapse", None), ("died", "days")])
def test_separated_term_is_not_estimable_and_others_are(target, time):
    separated = TRAIN.assign(**{target: TRAIN[target].mask(TRAIN["arm"] == "high", 0)})
    result = compare_frames(TRAIN, separated, target, time)
    assert [term["synthetic"] is None for term in result["terms"]] == [False, True, False, False]
    assert result["terms"][1]["same_conclusion"] is False


def test_complete_separation_of_training_rows_is_undefined():
    train = TRAIN.assign(relapse=(TRAIN["marker"] > 0) * 1)
    with pytest.raises(UndefinedMetricError, match="separate the outcome"):
        compare_frames(train, train, "relapse")


def test_unconverged_fit_is_not_reported(monkeypatch):
    monkeypatch.setattr(regression_fit, "_MAX_ITERATIONS", 1)
    with pytest.raises(UndefinedMetricError, match="did not converge"):
        compare_frames(TRAIN, TRAIN, "died", "days")


def test_collinear_covariate_is_omitted():
    train = TRAIN.assign(months=12 * TRAIN["age"])
    result = compare_frames(train, train, "relapse", covariates=[*COVARIATES, "months"])
    assert [term["term"] for term in result["terms"]] == TERM_NAMES
    assert result["omitted"] == ["months, per 100 units"]


def test_level_with_few_events_is_withheld_in_each_real_table():
    def limit_events(frame, arm):
        is_kept = frame["relapse"].where(frame["arm"] == arm, 0).cumsum() <= 3
        return frame.assign(relapse=frame["relapse"].where(is_kept | (frame["arm"] != arm), 0))

    result = compare_frames(limit_events(TRAIN, "high"), TRAIN, "relapse", holdout=limit_events(HOLDOUT, "low"))
    assert "high," not in str(result)
    assert [term["real"] is None for term in result["terms"]] == [True, False, False]


def test_grouped_event_times_give_nearly_same_hazard_ratios(monkeypatch):
    expected = get_estimates(compare_frames(TRAIN, TRAIN, "died", "days"), "train")
    monkeypatch.setattr(regression_fit, "MAX_EVENT_TIME_COUNT", 50)
    assert get_estimates(compare_frames(TRAIN, TRAIN, "died", "days"), "train") == pytest.approx(expected, rel=0.02)


def test_default_covariates_come_from_holdout_and_exclude_time():
    rng = np.random.default_rng(0)
    noise_names = [f"noise_{index}" for index in range(8)]
    train, holdout = (
        frame.assign(**{name: rng.normal(size=len(frame)).round(2) for name in noise_names})
        for frame in (TRAIN, HOLDOUT)
    )
    holdout["noise_7"] += 3 * holdout["died"]
    train, holdout = encode_frames(train, holdout)
    indices = select_covariates(create_analysis(train, "died", "days", []), train, holdout, 5)
    names = [train.columns[index].name for index in indices]
    assert (names[0], len(names)) == ("noise_7", 6)
    assert "days" not in names


def test_survival_curves_match_scipy_and_each_step_has_k_events():
    frame = TRAIN[:300].copy()
    frame.loc[:6, "arm"] = "rare"
    train, _, synthetic = encode_frames(frame, HOLDOUT, HOLDOUT)
    analysis = create_analysis(train, "died", "days")
    result = compare_survival_curves(analysis, analysis.covariate_indices, train, synthetic, 5)
    names = [curve["name"] for curve in result["curves"]]
    assert names == ["All rows", "arm = control", "arm = low", "arm = high or other"]
    assert len(result["times"]) >= 3
    arms = (["control", "low", "high", "rare"], ["control"], ["low"], ["high", "rare"])
    for curve, arm_names in zip(result["curves"], arms, strict=True):
        rows = frame[frame["arm"].isin(arm_names)]
        expected = ecdf(CensoredData.right_censored(rows["days"], rows["died"] == 0)).sf.evaluate(result["times"])
        assert curve["train"] == pytest.approx(expected)
        event_counts = np.diff([0, *(rows["died"][rows["days"] <= time].sum() for time in result["times"])])
        assert ((event_counts == 0) | (event_counts >= 5)).all()
        assert (rows["days"] > result["times"][-1]).sum() >= 5


def test_numeric_target_report_with_table_one():
    train = TRAIN.copy()
    train.loc[0, "marker"] = 1e6
    shifted = TRAIN.assign(age=TRAIN["age"] + 6)
    result = evaluate(shifted, train=train, holdout=HOLDOUT, target="score", covariates=["age"], privacy_tests=False)
    rows = {row["name"]: row for row in result.metrics["characteristics"]}
    assert list(rows)[:2] == ["score", "age"]
    assert rows["age"]["difference"] == pytest.approx(0.5, abs=0.03)
    assert rows["marker"]["train"]["mean"] == pytest.approx(TRAIN["marker"].mean(), abs=0.02)
    assert rows["arm = low"]["train"]["proportion"] == pytest.approx(TRAIN["arm"].eq("low").mean())
    assert "undefined, because it needs a binary --target" in result.format_summary()
    assert "One linear regression of “score”" in result.render_report()
