"""The autoregressive decoder: its sampler against its likelihood, on a table small enough to enumerate."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from scoehr.config import features
from scoehr.config.model import AutoencoderConfig
from scoehr.models.latent_diffusion.decoder import AutoregressiveDecoder, compute_bin_indices
from scoehr.models.latent_diffusion.token_index import TokenIndex
from scoehr.models.layers.categorical import compute_categorical_loss
from scoehr.models.noise import NoiseSource

TOKEN_FREQUENCIES = [
    [0.3, 0.2, 0.2, 0.3],
    [0.3, 0.7],
    [0.1, 0.8, 0.1],
    [0.9, 0.1],
    [0.05, 0.05, 0.85, 0.05],
    [0.4, 0.3, 0.3],
]
ALL_ROWS = torch.tensor(list(itertools.product(*(range(len(frequencies)) for frequencies in TOKEN_FREQUENCIES))))
FLAG_COLUMNS = [2, 1, 3]
"""One flag group, in sampling order."""
STATE = torch.ones(1, 3)
"""A latent of size 2, and one continuous value."""


@pytest.fixture
def decoder(monkeypatch):
    """A decoder with random weights, multi-column blocks, two high-cardinality columns and shared components."""
    monkeypatch.setattr(features, "MIN_NUMERIC_TOKEN_COUNT", 3)
    monkeypatch.setattr(features, "HIGH_CARDINALITY_THRESHOLD", 3)
    monkeypatch.setattr(features, "MAX_BLOCK_COUNT", 2)
    extra_fields = {
        "code_tokens": [(0, 0, 0), (0, 1, 1), (4, 0, 0), (4, 3, 2), (3, 1, 1)],
        "code_prefix_groups": [(0, 2), (0, 2), (1, 2)],
        "flag_groups": [FLAG_COLUMNS],
    }
    feature_spec = features.FeatureSpec.from_token_frequencies(TOKEN_FREQUENCIES, [-1], {5: 3}).model_copy(
        update=extra_fields
    )
    torch.manual_seed(0)
    decoder = AutoregressiveDecoder(
        feature_spec, TokenIndex(feature_spec), AutoencoderConfig(embedding_size=2, width=8, memory=8)
    ).eval()
    for weight in decoder.requires_grad_(False).parameters():
        weight.add_(0.2 * torch.randn_like(weight))
    return decoder


def compute_row_probabilities(decoder, is_calibrated=False):
    """Return the probability of each row of `ALL_ROWS` under the loss, optionally with the calibration terms."""
    noise = NoiseSource((0,), 1)
    losses = []
    for row in ALL_ROWS.split(1):
        logit_bias = compute_calibration_logits(decoder, row) if is_calibrated else None
        losses.append(
            decoder.compute_cross_entropy_loss(STATE, None, decoder.token_index(row), row >= 0, noise, logit_bias)
        )
    return (-torch.stack(losses)).exp()


def compute_calibration_logits(decoder, row):
    """Return the sum of the three calibration terms for a complete `row`, shape (1, tokens)."""
    token_index = decoder.token_index
    logits = decoder.continuous_bin_weights[compute_bin_indices(STATE[:, -1:])].sum(1)
    low_cardinality_count = token_index.low_cardinality_token_count
    token_indices = token_index(row).token_indices
    source_indices = token_indices[token_indices < low_cardinality_count]
    pair_weights = decoder.high_cardinality_head.low_cardinality_pair_weights
    logits[:, low_cardinality_count:] += pair_weights[source_indices].sum(0)
    flag_count = 0
    for column, biases in zip(FLAG_COLUMNS, decoder.count_bias.logit_biases, strict=True):
        logits[:, token_index.column_indices == column] += biases[flag_count]
        flag_count += int(row[0, column] != token_index.reference_tokens[column])
    return logits


def compute_reduced_chi_square(tokens, probabilities):
    """Return the mean Pearson statistic of the rows of `ALL_ROWS` that are expected more than 10 times."""
    cardinalities = [len(frequencies) for frequencies in TOKEN_FREQUENCIES]
    counts = np.bincount(np.ravel_multi_index(tokens.T.numpy(), cardinalities), minlength=len(ALL_ROWS))
    expected = len(tokens) * probabilities.numpy()
    is_frequent = expected > 10
    return np.mean((counts - expected)[is_frequent] ** 2 / expected[is_frequent])


def test_samples_follow_training_likelihood(decoder):
    probabilities = compute_row_probabilities(decoder)
    row_count = 200_000
    # The sum would differ from 1 if a column depended on itself or on a later column.
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    tokens = decoder.sample_tokens(STATE.expand(row_count, -1), None, NoiseSource((1,), row_count))
    assert compute_reduced_chi_square(tokens, probabilities) < 1.3


@pytest.mark.parametrize(
    "buffer_name",
    ["continuous_bin_weights", "count_bias.logit_biases", "high_cardinality_head.low_cardinality_pair_weights"],
)
def test_calibration_tensor_affects_sampling_but_not_loss(decoder, buffer_name):
    uncalibrated = compute_row_probabilities(decoder)
    decoder.get_buffer(buffer_name).normal_(std=0.5)
    assert compute_row_probabilities(decoder).equal(uncalibrated)
    calibrated = compute_row_probabilities(decoder, is_calibrated=True)
    assert calibrated.sum() == pytest.approx(1, abs=1e-4)
    row_count = 100_000
    tokens = decoder.sample_tokens(STATE.expand(row_count, -1), None, NoiseSource((1,), row_count))
    assert compute_reduced_chi_square(tokens, calibrated) < 1.3
    assert compute_reduced_chi_square(tokens, uncalibrated) > 3


def test_sampling_selects_only_allowed_tokens(decoder):
    def allow_odd_tokens(column, _):
        return (torch.arange(len(TOKEN_FREQUENCIES[column])) % 2 == 1)[:, None]

    tokens = decoder.sample_tokens(STATE.expand(5000, -1), None, NoiseSource((1,), 5000), allow_odd_tokens)
    assert set(tokens.unique().tolist()) == {1, 3}


def test_loss_and_gradient_match_torch_cross_entropy():
    torch.manual_seed(0)
    logits = torch.randn(5, 4, requires_grad=True)
    tokens = torch.tensor([[0, 2, 1, 0], [2, 0, 1, 1]])
    cell_weights = torch.tensor([[1.0, 1, 0, 1], [1, 0, 1, 1]])
    # Only the first column has a reference token, which is token 0.
    columns = F.pad(logits[:2].T, (1, 0)), logits[2:].T
    expected = sum(
        F.cross_entropy(column_logits, column_tokens, reduction="none") @ weights
        for column_logits, column_tokens, weights in zip(columns, tokens, cell_weights, strict=True)
    )
    targets = torch.tensor([1, 0, 4, 2, 3, 3]), torch.tensor([1, 2, 0, 1, 2, 3])
    loss = compute_categorical_loss(
        logits.clone(), torch.tensor([0, 0, 1, 1, 1]), torch.tensor([True, False]), targets, cell_weights
    )
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))
