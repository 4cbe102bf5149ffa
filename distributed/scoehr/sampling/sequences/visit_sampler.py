"""The callback through which a rollout samples from the model."""

import itertools

import numpy as np
import torch

from scoehr.models.base import GenerativeModel
from scoehr.models.noise import NoiseSource
from scoehr.preprocessing.sequences.history_features import ArrayDict
from scoehr.sampling.batching import sample_in_micro_batches
from scoehr.sampling.sequences.rollout import SampleVisitsCallback


def create_visit_sampler(
    model: GenerativeModel, key: tuple[int, ...], device: torch.device, micro_batch_size: int
) -> SampleVisitsCallback:
    """Return a callback that samples visits.

    Args:
        model: The trained model, on `device`.
        key: Determines the noise of all calls.
        device: The device of the forward passes.
        micro_batch_size: The maximum number of rows in one forward pass.
    """
    batch_counter = itertools.count()

    def sample_visits(history: ArrayDict, masks: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        def sample_micro_batch(batch_range: range) -> tuple[torch.Tensor, torch.Tensor]:
            row_slice = slice(batch_range.start, batch_range.stop)
            batch_history = {name: torch.from_numpy(array[row_slice]).to(device) for name, array in history.items()}
            batch_masks = {index: torch.from_numpy(mask[row_slice]).to(device).T for index, mask in masks.items()}
            noise = NoiseSource((*key, next(batch_counter)), len(batch_range), device=device)
            return model.sample_rows(
                noise, token_weight_callback=lambda index, _: batch_masks.get(index), history=batch_history
            )

        return sample_in_micro_batches(sample_micro_batch, len(history["visit"]), micro_batch_size)

    return sample_visits
