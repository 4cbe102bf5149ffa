"""Tests of `scoehr compare`."""

import json
import re

import pytest
import yaml

from scoehr import ScoehrError, Synthesizer
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.workflows.compare import load_comparison_configs

SHORT_TRAINING = {"autoencoder": {"steps": 5}, "gan": {"steps": 2, "batch_size": 20}}


def write_config(directory, name, **fields):
    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump(fields))
    return path


@pytest.fixture
def data_path(tmp_path):
    cohort = simulate_emergency_visits(500)[["age", "sex", "diabetes", "complaint", "admitted"]]
    cohort.to_csv(tmp_path / "ed.csv", index=False)
    return tmp_path / "ed.csv"


def test_config_split_applies_to_all_models(tmp_path):
    best_config = write_config(tmp_path, "best", seed=3, holdout=0.3)
    configs = load_comparison_configs(["medgan"], [best_config])
    assert {name: (config.seed, config.holdout) for name, config in configs.items()} == {
        "medgan": (3, 0.3),
        "best": (3, 0.3),
    }
    with pytest.raises(ScoehrError, match="share one split and analysis: the 'seed' of 'other'"):
        load_comparison_configs([], [best_config, write_config(tmp_path, "other", seed=4)])
    with pytest.raises(ScoehrError, match="Two models are named 'medgan'"):
        load_comparison_configs(["medgan"], [write_config(tmp_path, "medgan")])


def test_comparison_ranks_models_despite_one_failure(scoehr, data_path, tmp_path):
    undertrained_config = write_config(tmp_path, "undertrained", preset="medgan", **SHORT_TRAINING)
    diverging_config = write_config(tmp_path, "diverging", autoencoder={"steps": 40, "learning_rate": 1e6})
    output_directory = tmp_path / "out"
    result = scoehr(
        "compare",
        data_path,
        "--out",
        output_directory,
        "--config",
        diverging_config,
        "--config",
        undertrained_config,
        "--target",
        "admitted",
    )
    assert result.code == 1
    assert re.search(r"diverging failed: .*diverged", result.out)
    assert (output_directory / "table.md").read_text() in result.out
    comparison = json.loads((output_directory / "comparison.json").read_text())
    scores = comparison["models"]["undertrained"]["utility"]
    references = comparison["references"]
    assert scores["detection"]["synthetic"]["value"] > references["detection"]["real"]["value"] + 0.15
    assert scores["dimension"]["synthetic"]["value"] > references["dimension"]["real"]["value"]
    assert f"| {references['sra']['real']['value']:.2f} ± " in result.out.split("Real against real")[1]
    assert "undertrained, log axes" in (output_directory / "figure_3.svg").read_text()
    assert len(Synthesizer.load(output_directory / "models" / "undertrained", quiet=True).sample(3)) == 3


def test_resume_trains_only_unfinished_models(scoehr, data_path, tmp_path, monkeypatch):
    config_paths = [write_config(tmp_path, name, preset=name, **SHORT_TRAINING) for name in ("medgan", "medbgan")]
    command = [
        "compare",
        data_path,
        "--out",
        tmp_path / "out",
        "--config",
        config_paths[0],
        "--config",
        config_paths[1],
    ]
    original_fit = Synthesizer.fit_prepared_table
    trained_presets = []

    def fit_and_interrupt_second_model(self, *arguments):
        trained_presets.append(self.config.preset)
        original_fit(self, *arguments)
        if len(trained_presets) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Synthesizer, "fit_prepared_table", fit_and_interrupt_second_model)
    assert scoehr(*command).code != 0
    assert "Pass --resume" in scoehr(*command).err
    assert "other data or settings" in scoehr(*command, "--resume", "--seed", 1).err
    resumed = scoehr(*command, "--resume")
    assert (resumed.code, trained_presets) == (0, ["medgan", "medbgan", "medbgan"])
    assert "medbgan was resumed" in resumed.out
    assert not list((tmp_path / "out").glob("*.checkpoint"))


def test_overwrite_rejects_unrelated_directory(scoehr, data_path, tmp_path):
    assert "not an earlier output" in scoehr("compare", data_path, "--out", tmp_path, "--overwrite").err
