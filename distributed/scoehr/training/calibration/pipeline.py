"""The ordered calibration steps. They match moments of the training data that training only approximates.

Each step repeatedly samples from the model, compares a statistic with the real one, and corrects the model in place.
To ablate a step, replace `CALIBRATION_STEPS` in the training process:

    pipeline.CALIBRATION_STEPS = tuple(step for step in pipeline.CALIBRATION_STEPS if step.name != "flag_counts")
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import torch

from scoehr.config.regressors import Regressor
from scoehr.models.base import GenerativeModel
from scoehr.models.batch import Batch
from scoehr.models.latent_diffusion.model import LatentDiffusion
from scoehr.training.batch_source import BatchSource
from scoehr.training.calibration.associations.calibrator import AssociationCalibrator, generate_association_samples
from scoehr.training.calibration.context import CalibrationContext
from scoehr.training.calibration.counts import FlagCountCalibrator
from scoehr.training.calibration.marginals import TokenFrequencyCalibrator, generate_token_samples
from scoehr.training.calibration.pairwise import PairwiseCalibrator
from scoehr.training.calibration.quantiles import QuantileCalibrator, generate_continuous_samples
from scoehr.training.calibration.sequence_endings import TerminationCalibrator, generate_termination_samples
from scoehr.training.calibration.sequences import (
    RecurrenceCalibrator,
    VisitFrequencyCalibrator,
    generate_first_visit_samples,
    generate_later_visit_samples,
)


class Calibrator[SampleT](Protocol):
    """Matches one statistic of generated rows to that of the real rows."""

    def update_model(self, sample: SampleT) -> None:
        """Correct the model in place, given a `sample` generated with its current weights."""


@dataclass(frozen=True)
class CalibrationStep[SampleT]:
    """A calibrator and the source of its samples."""

    name: str
    generate_samples: Callable[[CalibrationContext], Iterator[SampleT]]
    """Lazily yields one sample per iteration, or none if the step does not apply to the table."""
    create_calibrator: Callable[[CalibrationContext], Calibrator[SampleT]]


CALIBRATION_STEPS: tuple[CalibrationStep[Any], ...] = (
    CalibrationStep("token_frequencies", generate_token_samples, TokenFrequencyCalibrator),
    CalibrationStep("flag_counts", generate_token_samples, FlagCountCalibrator),
    CalibrationStep("pairwise_frequencies", generate_token_samples, PairwiseCalibrator),
    CalibrationStep("associations", generate_association_samples, AssociationCalibrator),
    CalibrationStep("first_visit_frequencies", generate_first_visit_samples, VisitFrequencyCalibrator),
    CalibrationStep("later_visit_frequencies", generate_later_visit_samples, VisitFrequencyCalibrator),
    CalibrationStep("recurrence_rates", generate_later_visit_samples, RecurrenceCalibrator),
    CalibrationStep("termination_rates", generate_termination_samples, TerminationCalibrator),
    CalibrationStep("continuous_quantiles", generate_continuous_samples, QuantileCalibrator),
)
"""Consecutive steps with the same `generate_samples` run jointly: each sample updates all of them, in this order."""


@torch.no_grad()
def calibrate_model(
    model: GenerativeModel,
    train_source: BatchSource,
    seed: int,
    regressors: Sequence[Regressor] = (),
    validation_rows: Batch | None = None,
) -> None:
    """Run `CALIBRATION_STEPS`. As published, the paper's method and its baselines are not calibrated.

    Args:
        model: A trained model in evaluation mode. Updated in place.
        train_source: The training rows.
        seed: The seed of the real rows' subsample and of all generated rows.
        regressors: The functions of columns whose associations are matched.
        validation_rows: The rows that were held out for early stopping.
    """
    if not isinstance(model, LatentDiffusion):
        return
    context = CalibrationContext(model, train_source, seed, regressors, validation_rows)
    for generate_samples, group in groupby(CALIBRATION_STEPS, key=lambda step: step.generate_samples):
        joint_steps = list(group)
        calibrators: list[Calibrator[Any]] = []
        for sample in generate_samples(context):
            # A calibrator is created only once a sample shows that its step applies.
            calibrators = calibrators or [step.create_calibrator(context) for step in joint_steps]
            for calibrator in calibrators:
                calibrator.update_model(sample)
