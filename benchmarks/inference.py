"""Measure whether inference from synthetic data is valid, on simulated tables with known coefficients.

    python benchmarks/inference.py --replicates 15 --out inference.csv

Each replicate simulates a real table, trains a model with the default settings, analyzes several synthetic datasets
and combines their estimates. The model is trained twice: with the analysis declared, and without.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit

import scoehr

COEFFICIENTS = pd.Series(
    {
        "age": 0.4,
        "treated": -0.5,
        "diabetic": 0.4,
        "creatinine": 0.3,
        "late_stage": 0.5,
        "sodium": 0.0,
        "sodium_squared": 0.25,
        "treated_diabetic": 0.6,
        "pressure": 0.0,
        "female": 0.0,
        "smoker": 0.0,
    }
)
COVARIATES = ["age", "treated", "diabetic", "creatinine", "stage", "sodium", "pressure", "female", "smoker"]
TERM_GROUPS = {"sodium_squared": "U-shape", "treated_diabetic": "interaction"}
FAMILIES = ("linear", "logistic", "cox")
LINEAR_NOISE_DEVIATION = 1.5


def build_design_matrix(table: pd.DataFrame) -> pd.DataFrame:
    """Return the terms of `COEFFICIENTS` for a real or synthetic `table`."""
    sodium = (table["sodium"] - 139) / 4
    terms = table.assign(
        age=(table["age"] - 62) / 12,
        late_stage=table["stage"] == "III",
        sodium=sodium,
        sodium_squared=sodium**2,
        treated_diabetic=table["treated"] * table["diabetic"],
        pressure=(table["pressure"] - 130) / 15,
    )
    return terms[COEFFICIENTS.index].astype(float)


def simulate_table(family: str, row_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a table in which the treatment is confounded, and two null predictors correlate with true ones."""
    age = rng.normal(size=row_count)
    diabetic = rng.binomial(1, expit(0.5 * age - 0.6))
    table = pd.DataFrame(
        {
            "age": np.round(62 + 12 * age),
            "female": rng.binomial(1, 0.5, row_count),
            "diabetic": diabetic,
            "smoker": rng.binomial(1, expit(0.8 * diabetic - 1.2)),
            "treated": rng.binomial(1, expit(-0.4 * age)),
            "stage": rng.choice(["I", "II", "III"], row_count, p=[0.4, 0.35, 0.25]),
            "creatinine": np.round(np.exp(0.1 * age + 0.2 * diabetic + rng.normal(0, 0.45, row_count)), 2),
            "sodium": np.round(rng.normal(139, 4, row_count), 1),
            "pressure": np.round(130 + 15 * (0.5 * age + rng.normal(0, 0.87, row_count))),
        }
    )
    predictor = (build_design_matrix(table) @ COEFFICIENTS).to_numpy()
    if family == "linear":
        return table.assign(outcome=np.round(predictor + rng.normal(0, LINEAR_NOISE_DEVIATION, row_count), 2))
    if family == "logistic":
        return table.assign(outcome=rng.binomial(1, expit(predictor - 1.4)))
    event_days = 1500 * (rng.exponential(size=row_count) / np.exp(predictor - 0.7)) ** (1 / 1.3)
    censoring_days = rng.uniform(200, 2500, row_count)
    days = np.ceil(np.minimum(event_days, censoring_days))
    return table.assign(days=days, outcome=(event_days <= censoring_days).astype(int))


def fit_regression(family: str, table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return the estimates of `COEFFICIENTS` in `table`, and their standard errors."""
    design_matrix = build_design_matrix(table)
    if family == "cox":
        result = sm.PHReg(table["days"], design_matrix, status=table["outcome"]).fit()
        return pd.Series(result.params, COEFFICIENTS.index), pd.Series(result.bse, COEFFICIENTS.index)
    distribution = sm.families.Binomial() if family == "logistic" else sm.families.Gaussian()
    result = sm.GLM(table["outcome"], sm.add_constant(design_matrix), distribution).fit()
    return result.params[COEFFICIENTS.index], result.bse[COEFFICIENTS.index]


def run_replicate(family: str, seed: int, row_count: int, dataset_count: int) -> pd.DataFrame:
    """Return an estimate and a standard error for each term, from the real table and from each kind of model."""
    table = simulate_table(family, row_count, np.random.default_rng([seed, FAMILIES.index(family)]))
    estimates, errors = fit_regression(family, table)
    results = {"real": pd.DataFrame({"estimate": estimates, "standard_error": errors})}
    analysis = {"target": "outcome", "covariates": COVARIATES, "time": "days" if family == "cox" else None}
    for name, settings in (("declared", analysis), ("undeclared", {})):
        synthesizer = scoehr.Synthesizer(seed=seed, quiet=True, **settings).fit(table)
        fits = [fit_regression(family, dataset) for dataset in synthesizer.sample_datasets(dataset_count, row_count)]
        combined = scoehr.combine_estimates(*zip(*fits, strict=True), real_rows=row_count, synthetic_rows=row_count)
        results[name] = combined[["estimate", "standard_error"]]
    return pd.concat(results, names=["source", "term"]).reset_index().assign(family=family, seed=seed)


def summarize_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return the estimates as a fraction of the truth, the coverage of 95% intervals, and the false-positive rate."""
    truth = results["term"].map(COEFFICIENTS)
    is_covered = (results["estimate"] - truth).abs() <= 1.96 * results["standard_error"]
    groups = results["term"].map(TERM_GROUPS).fillna("main effects").where(truth != 0)
    keys = [results["family"], results["source"]]
    summary = (results["estimate"] / truth).groupby([*keys, groups], sort=False).mean().unstack()
    summary["coverage"] = is_covered[truth != 0].groupby(keys).mean()
    summary["false positives"] = (~is_covered[truth == 0]).groupby(keys).mean()
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicates", type=int, default=15)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--datasets", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="The seed of the first replicate.")
    parser.add_argument("--out", type=Path, help="A CSV file for every estimate, rewritten after each replicate.")
    arguments = parser.parse_args()
    results = []
    for seed in range(arguments.seed, arguments.seed + arguments.replicates):
        results += [run_replicate(family, seed, arguments.rows, arguments.datasets) for family in arguments.families]
        if arguments.out:
            pd.concat(results).to_csv(arguments.out, index=False)
    print(summarize_results(pd.concat(results, ignore_index=True)).round(3).to_string())


if __name__ == "__main__":
    main()
