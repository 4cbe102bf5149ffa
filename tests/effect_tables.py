"""Simulated patients with known regression coefficients."""

import numpy as np
import pandas as pd

from scoehr.io.loading import load_table
from scoehr.metrics.data.analysis import parse_analysis
from scoehr.metrics.data.context import encode_real_tables
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.infer import infer_schema

COVARIATES = ["arm", "age", "marker"]


def simulate_trial(row_count, seed, scale=1.0, treatment_scale=1.0):
    """Return a trial in which every coefficient is multiplied by `scale`, and the treatment's by `treatment_scale`."""
    rng = np.random.default_rng(seed)
    arm = rng.choice(["control", "low", "high"], row_count, p=[0.5, 0.3, 0.2])
    age = rng.normal(60, 12, row_count).round()
    marker = rng.normal(0, 2, row_count).round(2)
    treatment_effect = -0.3 * (arm == "low") - 0.6 * (arm == "high")
    risk = scale * (treatment_scale * treatment_effect + 0.03 * (age - 60) + 0.25 * marker)
    event_time = 900 * rng.exponential(size=row_count) / np.exp(risk)
    censoring_time = rng.uniform(1, 2500, row_count)
    return pd.DataFrame(
        {
            "arm": arm,
            "age": age,
            "marker": marker,
            "relapse": (risk + rng.logistic(size=row_count) > 0).astype(int),
            "score": (risk + rng.normal(size=row_count)).round(2),
            "died": (event_time < censoring_time).astype(int),
            "days": np.ceil(np.minimum(event_time, censoring_time) / 10) * 10,
        }
    )


def encode_frames(train, holdout, *others, patient_key=None):
    tables = [load_table(frame) for frame in (train, holdout, *others)]
    schema = infer_schema(tables[0], Schema(patient_key=patient_key, rules=[], visits=False))
    encoder, real_tables = encode_real_tables(schema, tables[:2], 5)
    return *real_tables, *(encoder(table, 0) for table in tables[2:])


def create_analysis(train, target, time=None, covariates=COVARIATES):
    return parse_analysis(target, time, covariates, train, [], 5)
