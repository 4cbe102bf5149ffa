"""Reproduce the main analysis of a colon cancer trial from a synthetic release.

    python examples/colon_trial.py colon.csv --out out

The trial (Moertel et al. 1990) compared observation, levamisole, and levamisole with fluorouracil after surgery, in 929
patients. Its data are the dataset `colon` of the R package survival. To export the records of death, run in R:

    write.csv(subset(survival::colon, etype == 2, -c(study, etype)), "colon.csv", row.names = FALSE, na = "")
"""

import argparse

import numpy as np
import pandas as pd
from statsmodels.duration.hazard_regression import PHReg

import scoehr

ARMS = ["Lev", "Lev+5FU"]
DATASET_COUNT = 20


def fit_cox_model(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return the log hazard ratio of death for each arm against observation, and its standard error."""
    arms = pd.DataFrame({arm: table["rx"] == arm for arm in ARMS}, dtype=float)
    result = PHReg(table["time"], arms, status=table["status"], ties="efron").fit()
    return pd.Series(result.params, ARMS), pd.Series(result.bse, ARMS)


def format_hazard_ratios(intervals: pd.DataFrame) -> pd.Series:
    """Return the `estimate`, `lower` and `upper` columns of `intervals`, which are logarithms, as text."""
    return np.exp(intervals).apply("{0.estimate:.2f} ({0.lower:.2f} to {0.upper:.2f})".format, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--out", required=True)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    # The custodian declares the analysis, and releases a synthetic table with its report.
    real = pd.read_csv(arguments.data)
    result = scoehr.run(real, out=arguments.out, target="status", time="time", covariates=["rx"], seed=arguments.seed)
    print(result.evaluation.verdict)
    if result.synthetic is None:
        raise SystemExit("The release was refused.")
    train_row_count = round(len(real) * (1 - result.synthesizer.config.holdout))
    datasets = result.synthesizer.sample_datasets(DATASET_COUNT, len(real), seed=arguments.seed)

    # The analyst fits the model to each dataset, and combines the estimates.
    hazard_ratios = {}
    for title, tables in (("The released table", [result.synthetic]), (f"{DATASET_COUNT} datasets", datasets)):
        estimates, standard_errors = zip(*map(fit_cox_model, tables), strict=True)
        intervals = scoehr.combine_estimates(
            estimates, standard_errors, real_rows=train_row_count, synthetic_rows=len(real)
        )
        hazard_ratios[title] = format_hazard_ratios(intervals)

    estimate, error = fit_cox_model(real)
    intervals = pd.DataFrame({"estimate": estimate, "lower": estimate - 1.96 * error, "upper": estimate + 1.96 * error})
    print(pd.DataFrame({"The real trial": format_hazard_ratios(intervals), **hazard_ratios}).T)


if __name__ == "__main__":
    main()
