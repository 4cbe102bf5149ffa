"""The medGAN, medWGAN and medBGAN baselines."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from scoehr import Config, Synthesizer
from scoehr.common.checkpoint_store import CheckpointStore
from scoehr.config.features import FeatureSpec
from scoehr.models.noise import NoiseSource
from scoehr.models.registry import build_model


def build_untrained_gan(preset):
    return build_model(FeatureSpec.from_token_frequencies([[0.7, 0.3]] * 4, []), Config.from_source(preset=preset), 0)


def build_correlated_flags():
    rng = np.random.default_rng(0)
    is_sick = rng.random(600) < 0.4
    return pd.DataFrame({name: (is_sick ^ (rng.random(600) < 0.04)).astype(int) for name in "abc"})


def build_small_synthesizer(preset, step_count):
    gan = {"steps": step_count, "batch_size": 100, "blocks": 1, "discriminator_widths": [32], "learning_rate": 0.005}
    return Synthesizer(preset=preset, autoencoder={"steps": 20, "embedding_size": 8}, gan=gan, quiet=True)


@pytest.mark.parametrize("preset", ["medgan", "medwgan", "medbgan"])
def test_gan_learns_correlated_flags(preset):
    assert build_small_synthesizer(preset, 200).fit(build_correlated_flags()).sample(1000).corr().min(axis=None) > 0.6


@pytest.mark.parametrize(("preset", "expected_loss"), [("medgan", 0.4100), ("medwgan", -1), ("medbgan", 1)])
def test_generator_loss_depends_on_preset(preset, expected_loss):
    assert float(build_untrained_gan(preset).compute_generator_loss(torch.tensor([0.0, 2.0]))) == pytest.approx(
        expected_loss, abs=1e-4
    )


def test_critic_loss_includes_gradient_penalty():
    gan = build_untrained_gan("medwgan")
    gan.discriminator = torch.nn.Linear(4, 1, bias=False)
    gan.discriminator.weight.data = torch.tensor([[3.0, 0, 0, 0]])
    loss = gan.compute_discriminator_loss(torch.ones(5, 4), torch.zeros(5, 4), NoiseSource((0,), 5))
    assert loss.item() == pytest.approx(-3 + 10 * (3 - 1) ** 2)


def test_discriminator_depends_on_batch_mean():
    discriminator = build_untrained_gan("medgan").discriminator
    rows = torch.eye(4)
    assert discriminator(rows)[0] != discriminator(rows[[0, 0, 0, 0]])[0]


def test_adversarial_stage_trains_decoder_but_not_encoder():
    after_one_step = (
        build_small_synthesizer("medgan", 1).fit(build_correlated_flags()).artifact.load_model().autoencoder
    )
    after_three_steps = (
        build_small_synthesizer("medgan", 3).fit(build_correlated_flags()).artifact.load_model().autoencoder
    )
    assert after_one_step.encoder[0].weight.equal(after_three_steps.encoder[0].weight)
    assert not after_one_step.decoder.weight.equal(after_three_steps.decoder.weight)


def test_resumed_gan_matches_uninterrupted_run(tmp_path, monkeypatch):
    uninterrupted = build_small_synthesizer("medwgan", 24).fit(build_correlated_flags())
    save_checkpoint = CheckpointStore.save_checkpoint

    def save_then_interrupt(self, checkpoint):
        save_checkpoint(self, checkpoint)
        if b"optimizer.1." in checkpoint:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("scoehr.training.job.time", SimpleNamespace(monotonic=count(step=100).__next__))
        patch.setattr(CheckpointStore, "save_checkpoint", save_then_interrupt)
        build_small_synthesizer("medwgan", 24).fit(build_correlated_flags(), checkpoint=tmp_path / "checkpoint")
    resumed = build_small_synthesizer("medwgan", 24).fit(
        build_correlated_flags(), checkpoint=tmp_path / "checkpoint", resume=True
    )
    assert resumed.artifact.serialized_weights == uninterrupted.artifact.serialized_weights
