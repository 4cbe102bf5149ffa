"""A checkpoint that does not match the model is rejected, so that no tensor silently keeps its initial value."""

import pytest
import safetensors.torch

from scoehr import Synthesizer
from scoehr.common import checkpoint_store
from scoehr.common.checkpoint_store import CheckpointStore
from scoehr.config.features import FeatureSpec
from scoehr.config.model import ModelConfig
from scoehr.datasets.simulated import simulate_emergency_visits
from scoehr.training import job
from tiny import TINY


@pytest.mark.parametrize("checkpoint_index", [0, -1], ids=["autoencoder", "score network"])
def test_renamed_tensor_raises_error(monkeypatch, checkpoint_index):
    frame = simulate_emergency_visits(200)
    checkpoints = []
    monkeypatch.setattr(CheckpointStore, "save_checkpoint", lambda self, checkpoint: checkpoints.append(checkpoint))
    Synthesizer(TINY, quiet=True).fit(frame)
    tensors = safetensors.torch.load(checkpoints[checkpoint_index])
    tensors["network.autoencoder.renamed"] = tensors.pop("network.autoencoder.token_embedding")
    monkeypatch.setattr(CheckpointStore, "load_checkpoint", lambda self: safetensors.torch.save(tensors))
    with pytest.raises(RuntimeError, match=r"Missing key.*token_embedding"):
        Synthesizer(TINY, quiet=True).fit(frame)


def test_fingerprint_depends_on_checkpoint_format_version(monkeypatch):
    training_job = job.TrainingJob(FeatureSpec.from_token_frequencies([[0.5, 0.5]], []), ModelConfig(), 0, {}, {})
    fingerprint = job.compute_training_fingerprint(training_job)
    assert job.compute_training_fingerprint(training_job) == fingerprint
    monkeypatch.setattr(checkpoint_store, "CHECKPOINT_VERSION", checkpoint_store.CHECKPOINT_VERSION + 1)
    assert job.compute_training_fingerprint(training_job) != fingerprint
