"""A search on an embedded Ray."""

from functools import partial

import optuna
import pandas as pd
import pytest
import ray
from ray.tune import ExperimentAnalysis, ResultGrid

from scoehr import Synthesizer
from scoehr.cluster.autoencoder_cache import AutoencoderCache, open_cache_monitor
from scoehr.cluster.tune import RaySearchExecutor
from scoehr.config.compute import ComputeConfig
from scoehr.config.root import Config
from scoehr.datasets.simulated_database import simulate_database
from scoehr.preprocessing.prepare import load_and_prepare_table
from scoehr.training.trainer import Trainer
from scoehr.tuning.proposals import TrialProposer
from scoehr.tuning.search_space import SearchSpace, apply_hyperparameters
from scoehr.tuning.trial_log import TrialRecord, TrialScore
from scoehr.workflows import tune
from scoehr.workflows.holdout import split_train_holdout
from scoehr.workflows.trial_runner import DataSplit, TrialRunner


def test_asha_stops_bad_trials_except_the_baseline(two_workers, tmp_path):
    (tmp_path / "space.yaml").write_text("score.blocks: [1, 2, 3, 4]")
    space = SearchSpace.from_source(tmp_path / "space.yaml")
    score = TrialScore(value=0.6, detection_auc=0.6, is_memorizing=False)
    finished = [TrialRecord(number=5, hyperparameters={"score.blocks": 4}, screening_score=score, full_score=score)]

    def score_trial(hyperparameters, step_fraction):
        return score.model_copy(update={"value": 0.5 if hyperparameters["score.blocks"] == 2 else 0.9})

    trials = []
    executor = RaySearchExecutor(ComputeConfig(workers=1, device="cpu"), workers_per_trial=1)
    proposer = TrialProposer(Config(), space, finished)
    executor.run_trials(score_trial, proposer, 4, finished, trials.append, tmp_path / "tune")
    states = {trial.hyperparameters["score.blocks"]: trial.state for trial in trials}
    assert states == {1: "complete", 2: "complete", 3: "stopped"}


def test_shared_autoencoder_is_trained_once(two_workers, real_table, tiny_config, monkeypatch):
    stage_names = []

    def run_step(trainer, step, original=Trainer._run_training_step):
        stage_names.append(trainer.stage.name)
        return original(trainer, step)

    monkeypatch.setattr(Trainer, "_run_training_step", run_step)
    config = Config.from_source(tiny_config)
    table, schema = load_and_prepare_table(real_table, None, config)
    split = DataSplit(table[:400], table[400:])
    monitor_factory = partial(open_cache_monitor, ray.remote(AutoencoderCache).remote())
    runner = TrialRunner(config, schema, monitor_factory, config.compute)

    def run_trial(hyperparameters):
        stage_names.clear()
        return runner.run_trial(split, hyperparameters)[1]

    run_trial({"score.width": 32})
    assert "autoencoder" in stage_names
    artifact = run_trial({"score.width": 64})
    assert "autoencoder" not in stage_names
    run_trial({"autoencoder.kl_weight": 0.1})
    assert "autoencoder" in stage_names
    expected = Synthesizer(apply_hyperparameters(config, {"score.width": 64}), quiet=True)
    expected.fit_prepared_table(split.train, schema, None, False)
    assert artifact.serialized_weights == expected.artifact.serialized_weights


def test_interrupted_search_resumes_and_writes_results(two_workers, scoehr, fit_arguments, tmp_path, monkeypatch):
    (tmp_path / "space.yaml").write_text("score.depth: [1, 2]\nautoencoder.learning_rate: {low: 0.001, high: 0.03}")
    out = tmp_path / "out"
    command = ("tune", *fit_arguments, "--out", out, "--space", tmp_path / "space.yaml")
    command += ("--finalists", 1, "--repeats", 2, "--workers", 2, "--device", "cpu")
    validation_patients = set()

    def interrupt_search(trials, plan, run_repeats, *arguments):
        folds = run_repeats.args[0].args[1]
        validation_patients.update(folds.data["patient_id"].to_pylist())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tune, "_repeat_finalists", interrupt_search)
        interrupted = scoehr(*command, "--trials", 3)
    assert interrupted.code
    assert interrupted.err.count("Trial ") == 3
    assert not out.exists()
    assert "other data or settings" in scoehr(*command, "--resume", "--seed", 1).err
    resumed = scoehr(*command, "--trials", 5, "--resume")
    assert resumed.code == 0, resumed.err
    assert resumed.err.count("Trial ") == 2
    assert "The settings that mattered most" in resumed.out

    table, schema = load_and_prepare_table(fit_arguments[0], None, Config())
    _, holdout = split_train_holdout(table, schema, 0.2, 0, 5)
    assert validation_patients == set(table["patient_id"].to_pylist()) - set(holdout["patient_id"].to_pylist())
    trials = pd.read_csv(out / "trials.csv", index_col="trial")
    [winner] = trials.index[trials["state"] == "winner"]
    assert list(trials.index) == [0, 1, 2, 3, 4]
    assert trials["screening_score"].is_unique
    assert trials.loc[winner, "repeats_mean"] <= trials.loc[0, "repeats_mean"]
    best = Config.from_source(out / "best.yaml")
    assert best.autoencoder.learning_rate == pytest.approx(trials.loc[winner, "autoencoder.learning_rate"], rel=1e-4)
    assert Synthesizer.load(out / "model").config.autoencoder.model_dump() == best.autoencoder.model_dump()
    study = optuna.load_study(study_name="scoehr", storage=f"sqlite:///{out}/study.db")
    assert [trial.state.name == "PRUNED" for trial in study.trials] == list(trials["score"].isna())
    result_grid = ResultGrid(ExperimentAnalysis(str(out / "tune")))
    depths = {result.config["trial"]: result.config["score.depth"] for result in result_grid}
    assert depths == trials["score.depth"].to_dict()
    assert len(list(out.glob("tune/trial_*/events.out.tfevents.*"))) == 5
    assert not list(out.rglob("*.pkl"))
    assert all((out / plot).read_bytes().startswith(b"\x89PNG") for plot in ("progress.png", "importance.png"))
    assert not (tmp_path / "out.checkpoint").exists()


def test_a_database_is_tuned_by_patient_level_detection(two_workers, scoehr, tiny_config, tmp_path):
    tables = simulate_database(300)
    (tmp_path / "db").mkdir()
    for name in ("patients", "stays"):
        tables[name].to_csv(tmp_path / "db" / f"{name}.csv", index=False)
    (tmp_path / "tiny.yaml").write_text(Config.from_source(tiny_config).to_yaml(exclude={"compute"}))
    (tmp_path / "space.yaml").write_text("score.depth: [1, 2]")
    outcome = scoehr(
        *("tune", tmp_path / "db", "--out", tmp_path / "out", "--config", tmp_path / "tiny.yaml"),
        *("--space", tmp_path / "space.yaml", "--trials", 2, "--finalists", 1, "--repeats", 2, "--device", "cpu"),
    )
    assert outcome.code == 0, outcome.err
    assert pd.read_csv(tmp_path / "out/trials.csv")["score"].dropna().between(0.4, 1.2).all()
    assert set(Synthesizer.load(tmp_path / "out/model", quiet=True).sample(patients=5)) == {"patients", "stays"}
