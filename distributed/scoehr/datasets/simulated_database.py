"""A simulated hospital database with three levels, for tests and examples. It describes no real person."""

import numpy as np
import pandas as pd
from scipy.special import expit

LAB_ITEMS = {
    "sodium": (139.0, 3.5, 0, "mmol/L"),
    "potassium": (4.2, 0.45, 1, "mmol/L"),
    "creatinine": (1.3, 0.25, 2, "mg/dL"),
    "ph": (7.39, 0.04, 2, "pH"),
    "lactate": (2.4, 0.5, 1, "mmol/L"),
}
"""The mean, standard deviation, number of decimals and unit of each laboratory test."""
CHEMISTRY_PANEL = ("sodium", "potassium", "creatinine")
"""The tests of every draw."""
BLOOD_GAS_PANEL = ("ph", "lactate")
"""The tests that are added together to some draws, more often in a severe stay."""
SIMULATED_DATABASE_SCHEMA = {"tables": {"wards": {"reference": True}}}
"""The only declaration that the database needs: no data shows that a table describes no person."""

_SEVERITY_LOADINGS = {"sodium": -0.3, "potassium": 0.3, "creatinine": 0.8, "ph": -0.7, "lactate": 0.8}
_WARDS = {11: "Cardiology", 24: "General medicine", 37: "Intensive care", 52: "Surgery"}
_BACKGROUND_CODES = ("I10", "E11.9", "J18.9", "I50.9", "K21.9")
_KIDNEY_FAILURE_CODE = "N17.9"
_MINUTES_PER_DAY = 1440


def simulate_database(patient_count: int = 300, seed: int = 0) -> dict[str, pd.DataFrame]:
    """Simulate related tables.

    A stay's latent severity drives its laboratory values. Its `died` flag depends on its mean creatinine, as does the
    diagnosis N17.9, and no stay follows a death.

    Args:
        patient_count: The number of patients. Each has about 1.6 stays and 25 laboratory rows.
        seed: The random seed.

    Returns:
        `patients` (the root), `histories` (one-to-one with it), `stays`, the long table `labs` (with a denormalized
        `patient_id`), `diagnoses`, and the reference table `wards`.
    """
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame(
        {
            "patient_id": 10_000 + np.sort(rng.choice(8 * patient_count, patient_count, replace=False)),
            "sex": rng.choice(["F", "M"], patient_count),
            "age": rng.normal(62, 14, patient_count).clip(18, 89).round().astype(int),
        }
    )
    histories = pd.DataFrame(
        {
            "patient_id": patients["patient_id"],
            "smoker": rng.random(patient_count) < np.where(patients["sex"] == "M", 0.4, 0.2),
            "height": rng.normal(np.where(patients["sex"] == "M", 177, 164), 7).round(),
        }
    )[rng.random(patient_count) < 0.8].reset_index(drop=True)
    stays = []
    labs = []
    diagnoses = []
    stay_id = 500_000
    for patient_id, age in zip(patients["patient_id"], patients["age"], strict=True):
        admitted = pd.Timestamp("2021-01-01") + pd.Timedelta(minutes=int(rng.integers(700 * _MINUTES_PER_DAY)))
        for _ in range(1 + rng.poisson(0.8)):
            stay_id += int(rng.integers(1, 9))
            severity = 0.3 * (age - 62) / 14 + 0.95 * rng.normal()
            minute_count = int(_MINUTES_PER_DAY * (1 + rng.gamma(2, np.exp(0.3 * severity))))
            discharged = admitted + pd.Timedelta(minutes=minute_count)
            stay_labs = _simulate_labs(rng, admitted, minute_count, severity)
            creatinine = np.mean([value for _, item, value, _, _ in stay_labs if item == "creatinine"])
            has_died = bool(rng.random() < expit(-2 + 7 * (creatinine - 1.3)))
            ward_id = 37 if severity + rng.normal() > 1.2 else rng.choice([11, 24, 52])
            codes = [str(code) for code in rng.choice(_BACKGROUND_CODES, rng.integers(4), replace=False)]
            if creatinine > 1.45:
                codes.insert(0, _KIDNEY_FAILURE_CODE)
            stays.append((stay_id, patient_id, int(ward_id), admitted, discharged, has_died))
            labs += [(patient_id, stay_id, *row) for row in stay_labs]
            diagnoses += [(stay_id, rank, code) for rank, code in enumerate(codes, 1)]
            if has_died:
                break
            admitted = discharged + pd.Timedelta(minutes=int(_MINUTES_PER_DAY * rng.uniform(5, 200)))
    return {
        "patients": patients,
        "histories": histories,
        "stays": pd.DataFrame(stays, columns=["stay_id", "patient_id", "ward_id", "admitted", "discharged", "died"]),
        "labs": pd.DataFrame(labs, columns=["patient_id", "stay_id", "charttime", "test", "value", "unit", "flag"]),
        "diagnoses": pd.DataFrame(diagnoses, columns=["stay_id", "rank", "icd_code"]),
        "wards": pd.DataFrame({"ward_id": list(_WARDS), "specialty": list(_WARDS.values())}),
    }


def _simulate_labs(
    rng: np.random.Generator, admitted: pd.Timestamp, minute_count: int, severity: float
) -> list[tuple[pd.Timestamp, str, float, str, str]]:
    """Return one stay's rows of time, test, value, unit and flag. Each test's deviations are autocorrelated."""
    rows = []
    deviations = dict(zip(LAB_ITEMS, rng.normal(size=len(LAB_ITEMS)), strict=True))
    draw_count = 1 + rng.poisson(minute_count / _MINUTES_PER_DAY)
    for minute in np.sort(rng.choice(minute_count, draw_count, replace=False)):
        has_blood_gas = rng.random() < expit(severity - 1)
        for item in CHEMISTRY_PANEL + (BLOOD_GAS_PANEL if has_blood_gas else ()):
            mean, standard_deviation, decimals, unit = LAB_ITEMS[item]
            loading = _SEVERITY_LOADINGS[item]
            deviations[item] = 0.8 * deviations[item] + 0.6 * rng.normal()
            score = loading * severity + np.sqrt(1 - loading**2) * deviations[item]
            value = float(round(mean + standard_deviation * score, decimals))
            flag = "abnormal" if abs(value - mean) > 1.5 * standard_deviation else "normal"
            rows.append((admitted + pd.Timedelta(minutes=int(minute)), item, value, unit, flag))
    return rows
