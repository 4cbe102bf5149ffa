"""Simulated cohorts with known dependencies between columns. They describe no real person."""

import numpy as np
import pandas as pd
from scipy.special import expit

DIAGNOSES_BY_COMPLAINT = {
    "chest pain": ["R07.9", "I20.0", "I21.4", "K21.9"],
    "short of breath": ["J18.9", "J44.1", "I50.9", "J45.901"],
    "abdominal pain": ["R10.9", "K35.80", "K80.20", "N20.0"],
    "injury": ["S93.401", "S52.501", "S06.0X0", "S72.001"],
    "fever": ["B34.9", "N39.0", "A41.9", "J10.1"],
}
_CHRONIC_CODES = ("E11.9", "I10", "I50.9", "J44.9")
_ACUTE_CODES = ("N17.9", "J18.9", "N39.0", "E87.5", "A41.9")
_FIRST_PATIENT_ID = 100_000
_DAYS_PER_FOUR_YEARS = 1461
_FINAL_STAGE = 4


def simulate_emergency_visits(patient_count: int, seed: int = 0) -> pd.DataFrame:
    """Simulate one emergency department visit per patient.

    Chronic conditions and blood pressure depend on age. Triage, vital signs, lactate and admission depend on a latent
    severity. The diagnosis depends on the complaint. Only women are pregnant, lactate is present exactly if it was
    tested, and no departure precedes the arrival.

    Args:
        patient_count: The number of patients, and so of rows.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)

    def sample_bernoulli(log_odds: np.ndarray | float) -> np.ndarray:
        return rng.random(patient_count) < expit(log_odds)

    age = (18 + 77 * rng.beta(1.6, 2.0, patient_count)).astype(int)
    decades_over_50 = (age - 50) / 10
    is_female = sample_bernoulli(0.1)
    has_diabetes = sample_bernoulli(-1.7 + 0.4 * decades_over_50)
    has_hypertension = sample_bernoulli(-0.9 + 0.6 * decades_over_50 + 1.1 * has_diabetes)
    has_heart_failure = sample_bernoulli(-3.4 + 0.6 * decades_over_50 + has_hypertension)
    severity = rng.normal(0.2 * decades_over_50 + 0.7 * has_heart_failure, 1)

    complaints = list(DIAGNOSES_BY_COMPLAINT)
    complaint_logits = np.column_stack(
        [
            0.2 * decades_over_50,
            1.8 * has_heart_failure - 0.3,
            0.4 * is_female,
            -0.25 * decades_over_50,
            np.zeros(patient_count),
        ]
    )
    complaint_indices = (complaint_logits + rng.gumbel(size=complaint_logits.shape)).argmax(1)  # Gumbel-max sampling
    diagnosis_indices = rng.choice(4, patient_count, p=[0.5, 0.25, 0.15, 0.1])
    diagnosis = np.array(list(DIAGNOSES_BY_COMPLAINT.values()))[complaint_indices, diagnosis_indices]
    has_fever = complaint_indices == complaints.index("fever")
    systolic = rng.normal(126 + 3 * decades_over_50 + 14 * has_hypertension - 4 * severity, 15)
    is_manual_reading = sample_bernoulli(-0.8)
    systolic = np.where(is_manual_reading, systolic.round(-1), systolic.round())
    is_lactate_tested = sample_bernoulli(-1.2 + severity + 1.5 * has_fever)
    is_admitted = sample_bernoulli(-1.4 + 1.3 * severity + 0.7 * has_diabetes)
    arrival_date = np.datetime64("2024-01-01") + _to_timedelta(rng.integers(0, 731, patient_count))

    patient_ids = _FIRST_PATIENT_ID + rng.permutation(patient_count)
    departure_date = arrival_date + _to_timedelta(is_admitted * rng.geometric(0.25, patient_count))
    is_pregnant = is_female & (age < 45) & sample_bernoulli(-2.2)
    prior_visits = rng.negative_binomial(1, expit(0.6 - has_diabetes - 0.8 * has_heart_failure))
    triage = (3.2 - 0.7 * severity + rng.normal(0, 0.5, patient_count)).round().clip(1, 5)
    is_heart_rate_missing = sample_bernoulli(-2.5)
    heart_rate = rng.normal(84 + 8 * severity + 12 * has_fever, 11).round()
    temperature = rng.normal(36.8 + 1.6 * has_fever, 0.4 + 0.3 * has_fever).round(1)
    lactate = np.exp(rng.normal(0.3 + 0.3 * severity, 0.35)).round(1)

    return pd.DataFrame(
        {
            "patient_id": patient_ids,
            "arrived": arrival_date.astype(str),
            "left": departure_date.astype(str),
            "age": age,
            "sex": np.where(is_female, "F", "M"),
            "pregnant": is_pregnant.astype(int),
            "diabetes": has_diabetes.astype(int),
            "hypertension": has_hypertension.astype(int),
            "heart_failure": has_heart_failure.astype(int),
            "prior_visits": prior_visits,
            "complaint": np.array(complaints)[complaint_indices],
            "triage": triage.astype(int),
            "heart_rate": np.where(is_heart_rate_missing, np.nan, heart_rate),
            "systolic": systolic.astype(int),
            "temperature": temperature,
            "lactate_tested": is_lactate_tested.astype(int),
            "lactate": np.where(is_lactate_tested, lactate, np.nan),
            "diagnosis": diagnosis,
            "admitted": is_admitted.astype(int),
        }
    )


def simulate_clinic_visits(patient_count: int, seed: int = 0) -> pd.DataFrame:
    """Simulate the admissions of a kidney clinic, with a known disease progression.

    Between two admissions the stage increases by one with probability 0.3, up to 4, and never decreases. The eGFR
    decreases by 4 per visit on average. The probability of death is 0.2 at stage 4 and 0.02 at earlier stages. A
    survivor returns with probability 0.65, after a median of 160 days at stage 1, which halves with each stage. Each
    chronic code of a patient is recorded with probability 0.9 per admission, and one acute code is sampled
    independently for each admission.

    Args:
        patient_count: The number of patients.
        seed: The random seed.

    Returns:
        One row per admission, sorted by admission date.
    """
    rng = np.random.default_rng(seed)
    chronic_codes = np.array(_CHRONIC_CODES)
    admission_date = np.datetime64("2018-01-01") + _to_timedelta(rng.integers(0, _DAYS_PER_FOUR_YEARS, patient_count))
    birth_date = admission_date - _to_timedelta(rng.integers(30 * 365, 85 * 365, patient_count))
    sex = rng.choice(["F", "M"], patient_count)
    has_condition = rng.random((patient_count, len(chronic_codes))) < 0.3
    stage = rng.choice([1, 2, 3, 4], patient_count, p=[0.45, 0.3, 0.15, 0.1])
    egfr = rng.normal(105 - 15 * stage, 9)
    is_active = np.ones(patient_count, bool)
    visits = []
    while is_active.any():
        discharge_date = admission_date + _to_timedelta(rng.geometric(0.25, patient_count))
        has_died = rng.random(patient_count) < np.where(stage == _FINAL_STAGE, 0.2, 0.02)
        is_recorded = has_condition & (rng.random(has_condition.shape) < 0.9)
        acute_codes = rng.choice(_ACUTE_CODES, patient_count)
        diagnoses = [
            ";".join([acute_code, *chronic_codes[chronic_mask]])
            for acute_code, chronic_mask in zip(acute_codes, is_recorded, strict=True)
        ]
        visit = {
            "patient_id": _FIRST_PATIENT_ID + np.arange(patient_count),
            "admitted": admission_date.astype(str),
            "discharged": discharge_date.astype(str),
            "age": (admission_date - birth_date).astype(int) * 4 // _DAYS_PER_FOUR_YEARS,
            "sex": sex,
            "stage": stage,
            "egfr": egfr.round(1),
            "diagnoses": diagnoses,
            "outcome": np.where(has_died, "died", "home"),
        }
        visits.append(pd.DataFrame(visit)[is_active])
        is_active = is_active & ~has_died & (rng.random(patient_count) < 0.65)
        days_to_return = np.ceil(rng.lognormal(np.log(320 / 2.0**stage), 0.5)).astype(int)
        admission_date = discharge_date + _to_timedelta(days_to_return)
        stage = np.minimum(stage + (rng.random(patient_count) < 0.3), _FINAL_STAGE)
        egfr = np.maximum(egfr + rng.normal(-4, 3, patient_count), 3)
    return pd.concat(visits).sort_values("admitted", kind="stable", ignore_index=True)


def _to_timedelta(day_counts: np.ndarray) -> np.ndarray:
    return day_counts.astype("timedelta64[D]")
