"""Any single calibration step can be removed for an ablation."""

import numpy as np
import pytest
import torch

from scoehr import Config
from scoehr.config.features import FeatureSpec
from scoehr.config.regressors import Regressor
from scoehr.models.registry import build_model
from scoehr.training.batch_source import InMemoryBatchSource
from scoehr.training.calibration import pipeline, sequence_endings
from tiny import TINY

ROW_COUNT = 400
COLUMN_COUNT = 6
TENSORS_BY_STEP = {
    "token_frequencies": "autoencoder.decoder.output_bias",
    "flag_counts": "autoencoder.decoder.count_bias.logit_biases",
    "pairwise_frequencies": "autoencoder.decoder.pairwise_weights",
    "associations": "autoencoder.history_bias.visit_bias.token_bias",  # Its own tensors exist only with it.
    "first_visit_frequencies": "autoencoder.history_bias.visit_bias.token_bias",
    "later_visit_frequencies": "autoencoder.history_bias.visit_bias.token_bias",
    "recurrence_rates": "autoencoder.history_bias.recurrence_bias.column_bias",
    "termination_rates": "autoencoder.history_bias.termination_bias",
    "continuous_quantiles": "quantile_calibration.source_quantiles",
}
"""A tensor that depends on each step."""


def calibrate_untrained_model(removed_step_name=None):
    """Return the weights of an untrained model after calibration to two-visit histories of identical flags."""
    visit_fields = {"has_visits": True, "visit_group_boundaries": [1, 2], "flag_groups": [[0, 1, 2]]}
    feature_spec = FeatureSpec.from_token_frequencies([[0.6, 0.4]] * COLUMN_COUNT, [-1])
    model = build_model(feature_spec.model_copy(update=visit_fields), Config.from_source(TINY), 0)
    row_indices = torch.arange(ROW_COUNT)
    tokens = (row_indices % 5 < 2).int()[:, None].repeat(1, COLUMN_COUNT)
    visit_numbers = 1 + row_indices % 2
    previous_tokens = tokens.where(visit_numbers[:, None] > 1, -1)
    rows = {
        "tokens": tokens,
        "quantiles": torch.full((ROW_COUNT, 1, 2), 0.4),
        "visit": visit_numbers,
        "previous": previous_tokens,
        "earlier": previous_tokens,
        "measured": torch.zeros(ROW_COUNT, 3),
    }
    regressors = [Regressor(column, False, np.array([0.0, 1.0])) for column in range(COLUMN_COUNT)]
    remaining_steps = tuple(step for step in pipeline.CALIBRATION_STEPS if step.name != removed_step_name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "CALIBRATION_STEPS", remaining_steps)
        patch.setattr(sequence_endings, "FINAL_ROW_COUNT_RANGE", (1024, 1024))
        pipeline.calibrate_model(model, InMemoryBatchSource(rows), 0, regressors)
    return model.state_dict()


@pytest.fixture(scope="module")
def fully_calibrated_weights():
    return calibrate_untrained_model()


@pytest.mark.parametrize("step_name", [step.name for step in pipeline.CALIBRATION_STEPS])
def test_removing_step_changes_its_tensor(fully_calibrated_weights, step_name):
    weights = calibrate_untrained_model(step_name)
    assert all(weight.isfinite().all() for weight in weights.values())
    tensor_name = TENSORS_BY_STEP[step_name]
    assert not weights[tensor_name].equal(fully_calibrated_weights[tensor_name])
