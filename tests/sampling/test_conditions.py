"""Rows satisfy their conditions, other columns follow the conditional distribution, and bad conditions are rejected."""

import numpy as np
import pandas as pd
import pytest

from scoehr import Synthesizer
from scoehr.common.errors import ScoehrError
from scoehr.datasets.simulated import simulate_clinic_visits, simulate_emergency_visits
from scoehr.sampling.importance.proposal import Proposal
from tiny import TINY


@pytest.mark.parametrize(
    ("where", "query", "correlated_columns"),
    [
        ("heart_failure=1", "heart_failure == 1", ["age", "hypertension", "admitted"]),
        (["age>=75", "admitted=1"], "age >= 75 and admitted == 1", ["hypertension", "heart_failure", "systolic"]),
        ({"age": 30, "complaint": "fever"}, "age == 30 and complaint == 'fever'", ["temperature", "hypertension"]),
        ("lactate is not missing", "lactate.notna()", ["lactate_tested", "admitted", "temperature"]),
    ],
)
def test_correlated_columns_match_conditional_means(
    trained_synthesizer, reference_table, where, query, correlated_columns
):
    synthetic = trained_synthesizer.sample(3000, where=where)
    subgroup = reference_table.query(query)
    assert len(synthetic.query(query)) == 3000
    error = (synthetic[correlated_columns].mean() - subgroup[correlated_columns].mean()).abs()
    shift = (reference_table[correlated_columns].mean() - subgroup[correlated_columns].mean()).abs()
    assert (error < 0.3 * shift).all(), (error / shift).to_dict()


def test_cohort_matches_filtered_unconditional_sample(trained_synthesizer):
    subgroup = trained_synthesizer.sample(40_000).query("diabetes == 1 and systolic >= 150").select_dtypes("number")
    synthetic = trained_synthesizer.sample(4000, where=["diabetes=1", "systolic>=150"])[subgroup.columns]
    assert ((synthetic.mean() - subgroup.mean()).abs() <= 0.12 * subgroup.std()).all()


@pytest.fixture
def candidate_batch_sizes(monkeypatch):
    """The size of each micro-batch of candidates, excluding the pilot run."""
    batch_sizes = []
    sample_candidates = Proposal.sample_accepted_candidates

    def record_batch_size(proposal, model, noise, max_weight):
        batch_sizes.append(noise.row_count)
        return sample_candidates(proposal, model, noise, max_weight)

    monkeypatch.setattr(Proposal, "sample_accepted_candidates", record_batch_size)
    return batch_sizes


def test_rare_category_and_exact_age_need_few_candidates(candidate_batch_sizes):
    real_table = simulate_emergency_visits(100_000)[["age", "sex", "systolic", "admitted"]]
    real_table["site"] = np.random.default_rng(0).choice(
        ["North", "South", "Island"], len(real_table), p=[0.5, 0.49, 0.01]
    )
    synthesizer = Synthesizer(TINY, quiet=True).fit(real_table)
    assert (
        len(synthesizer.sample(5000, where=["site=Island", "age=47"]).query("site == 'Island' and age == 47")) == 5000
    )
    assert sum(candidate_batch_sizes) < 15_000  # filtering would require about 30 million candidates


def test_many_weak_predictors_shift_with_few_candidates(candidate_batch_sizes):
    rng = np.random.default_rng(0)
    predictors = pd.DataFrame(rng.random((12_000, 40)) < 0.3).add_prefix("cause_").astype(int)
    real_table = predictors.assign(
        ill=(rng.random(len(predictors)) < 0.01 * np.exp(0.5 * (predictors.sum(axis=1) - 12))).astype(int)
    )
    synthesizer = Synthesizer(TINY, autoencoder={"steps": 300}, quiet=True).fit(real_table)
    filtered = synthesizer.sample(60_000).query("ill == 1")[predictors.columns]
    synthetic = synthesizer.sample(4000, where="ill=1")[predictors.columns]
    assert filtered.sum(axis=1).mean() > 14.5
    assert synthetic.sum(axis=1).mean() == pytest.approx(filtered.sum(axis=1).mean(), abs=0.4)
    assert sum(candidate_batch_sizes) < 3 * len(synthetic)


def test_early_rejection_keeps_later_columns_aligned():
    """Candidates are rejected during decoding, here between two high-cardinality columns."""
    rng = np.random.default_rng(0)
    kind_indices = rng.integers(2, size=12_000)
    dose = rng.normal(size=12_000)
    real_table = pd.DataFrame(
        {"dose": dose, "kind": np.array(["a", "b"])[kind_indices], "high": (dose > 0).astype(int)}
    )
    for name in ("first", "second"):
        real_table[name] = (
            real_table["kind"] + np.where(dose > 0, "x", "y") + rng.integers(30, size=len(real_table)).astype(str)
        )
    synthesizer = Synthesizer(TINY, autoencoder={"steps": 300, "memory": 64, "batch_size": 256}, quiet=True).fit(
        real_table
    )
    assert len(synthesizer.artifact.load_model().feature_spec.high_cardinality_columns) == 2
    for where in ("first=ax1,by2,bx3", "high=1", "dose>1"):
        synthetic = synthesizer.sample(2000, where=where)
        assert (synthetic["second"].str[0] == synthetic["kind"]).mean() > 0.9
        assert ((synthetic["second"].str[1] == "x") == (synthetic["dose"] > 0)).mean() > 0.9
        assert len(synthesizer.sample(1, where=where)) == 1


@pytest.mark.parametrize(
    ("where", "query"),
    [
        (
            ["triage=1,2", "age=30..80", "heart_rate is missing"],
            "triage <= 2 and 30 <= age <= 80 and heart_rate.isna()",
        ),
        (["age=20..22,80..", "site=A, B"], "(20 <= age <= 22 or age >= 80) and site == 'A, B'"),
        (["site != North", "triage>3", "insured=no"], "site != 'North' and triage > 3 and not insured"),
        (["codes has I50*", "codes has no I10"], "codes.str.contains('I50') and not codes.str.contains('I10')"),
        (["band=old", "arrived=2024-03"], "age >= 65 and band == 'old' and arrived.str.startswith('2024-03')"),
        ("left>2025-09-30", "left > '2025-09-30'"),
        ({"age": (None, 30), "codes": "N18.3", "insured": True}, "age <= 30 and codes.str.contains('N18') and insured"),
    ],
)
def test_rows_satisfy_each_condition_syntax(undertrained_synthesizer, where, query):
    synthetic = undertrained_synthesizer.sample(150, where=where)
    assert len(synthetic) == len(synthetic.query(query)) == synthetic["patient_id"].nunique() == 150
    assert (synthetic["arrived"] <= synthetic["left"]).all()


@pytest.mark.parametrize(
    ("where", "expected_message"),
    [
        (["age>70", "age<60"], "contradict each other"),
        (["sex=M", "pregnant=1"], "no row can satisfy"),
        (["band=young", "age>80"], "no row can satisfy"),
        ("age>120", "outside the data"),
        ("site=Unique", "outside the data"),
        ("site=north", "nearest is 'North'"),
        ("codes has Z99", "outside the data"),
        ("age is missing", "outside the data"),
        (["age=30", "triage=1", "site=North"], "fewer than 5 patients"),
        ("agee=3", "Did you mean 'age'"),
        ("patient_id=100001", "is not modeled"),
        ("age", "Cannot parse"),
        ("age>old", "not a number"),
        ("site>3", "is categorical"),
    ],
)
def test_invalid_condition_reports_reason(undertrained_synthesizer, where, expected_message):
    with pytest.raises(ScoehrError, match=expected_message):
        undertrained_synthesizer.sample(10, where=where)


def test_unknown_keyword_raises_type_error(undertrained_synthesizer):
    with pytest.raises(TypeError, match="wher"):
        undertrained_synthesizer.sample(10, wher="sex=F")


def test_balance_gives_exact_interleaved_proportions(undertrained_synthesizer):
    equal_sample = undertrained_synthesizer.sample(300, balance="band", where="sex=F")
    assert equal_sample["band"].value_counts().tolist() == [100] * 3
    assert set(equal_sample["sex"]) == {"F"} and equal_sample["band"][:10].nunique() == 3
    weighted_sample = undertrained_synthesizer.sample(200, balance="age=..64:1,65..:3")
    assert (weighted_sample["age"] >= 65).sum() == 150
    assert (undertrained_synthesizer.sample(10, balance={"sex": {"F": 0.7, "M": 0.3}})["sex"] == "F").sum() == 7


def test_command_is_reproducible_and_rejection_writes_nothing(
    scoehr, saved_model_path, undertrained_synthesizer, tmp_path
):
    arguments = ("sample", saved_model_path, "--rows", 20, "--seed", 4, "--where", "sex=F", "--where")
    assert scoehr(*arguments, "age>=65", "--out", tmp_path / "a.parquet").code == 0
    same_seed_ages = undertrained_synthesizer.sample(20, seed=4, where=["sex=F", "age>=65"])["age"].tolist()
    other_seed_ages = undertrained_synthesizer.sample(20, seed=5, where=["sex=F", "age>=65"])["age"].tolist()
    assert pd.read_parquet(tmp_path / "a.parquet")["age"].tolist() == same_seed_ages != other_seed_ages
    rejected_result = scoehr(*arguments, "age>=165", "--out", tmp_path / "b.csv")
    assert rejected_result.code == 1 and "outside the data" in rejected_result.err
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_conditions_apply_to_first_visit():
    synthetic = Synthesizer(TINY, quiet=True).fit(simulate_clinic_visits(400)).sample(400, where=["stage=2", "age>=60"])
    first_visits = synthetic.groupby("patient_id").head(1)
    assert (
        len(first_visits) < len(synthetic) and (first_visits["stage"] == 2).all() and (first_visits["age"] >= 60).all()
    )


def test_baseline_preset_rejects_conditioning(mixed_type_table):
    synthesizer = Synthesizer(preset="medgan", autoencoder={"steps": 2}, gan={"steps": 2}, quiet=True)
    synthesizer.fit(mixed_type_table[["age", "sex"]])
    for call in (
        lambda: synthesizer.sample(5, where="sex=F"),
        lambda: synthesizer.impute(mixed_type_table),
        lambda: synthesizer.sample(given=mixed_type_table),
    ):
        with pytest.raises(ScoehrError, match="'medgan' preset does not support conditions"):
            call()
