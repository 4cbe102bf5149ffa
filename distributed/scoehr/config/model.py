"""Model, training and solver settings, and the presets. It does not import torch, so configs validate quickly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from scoehr.common.frozen_model import FrozenModel

UnitFraction = Annotated[float, Field(ge=0, lt=1)]
Architecture = Literal[
    "latent-diffusion", "paper-latent-diffusion", "paper-data-space-diffusion", "medgan", "medwgan", "medbgan"
]
"""Names a model class without importing torch. `models.registry` resolves it."""
MIN_UNET_LEVEL_WIDTH = 8


class StageConfig(FrozenModel):
    """The optimization settings of one training stage."""

    steps: PositiveInt | None = None
    """The maximum number of optimizer steps; null to derive it from the table's size. Early stopping may use fewer."""
    epochs: PositiveFloat | None = None
    """The maximum number of passes over the rows, if `steps` is null."""
    batch_size: PositiveInt = 256
    """The number of rows per step, summed over all workers."""
    learning_rate: PositiveFloat = 0.004
    """The peak learning rate. The stage's schedule multiplies it by a factor of at most 1."""
    weight_decay: NonNegativeFloat = 0.2
    """In the default preset, the decoupled weight decay of weight matrices. In the others, Adam's L2 penalty."""

    def compute_max_steps(self, row_count: int, default_step_count: float = 1) -> int:
        """Return the step limit for `row_count` rows: from `steps`, else `epochs`, else `default_step_count`."""
        if self.steps:
            return self.steps
        return math.ceil(self.epochs * row_count / self.batch_size if self.epochs else default_step_count)


class AutoencoderConfig(StageConfig):
    """The autoencoder's dimensions and training."""

    learning_rate: PositiveFloat = 0.006
    embedding_size: PositiveInt = 8
    """The width of the latent."""
    width: PositiveInt = 128
    """The width of the encoder, and of the decoder's layers that receive the latent."""
    memory: PositiveInt = 384
    """The width of the decoder's hidden state, which summarizes the columns sampled so far."""
    dropout: UnitFraction | None = None
    """The dropout rate of the hidden state; null to derive it from the table's size."""
    weight_decay: NonNegativeFloat | None = None  # type: ignore[assignment]
    """The optimizer's weight decay; null to derive it from the table's size."""
    kl_weight: NonNegativeFloat = 0.95
    """The weight of the KL divergence. Higher values make the latent noisier and leave more to the decoder."""

    def resolve_regularization(self, row_count: int, column_count: int) -> Self:
        """Return a copy in which a null `dropout` or `weight_decay` is replaced by its default for the table's shape.

        Smaller tables are regularized more strongly, because fitting their sampling noise would reveal their patients.
        So are those whose `column_count` is large for their `row_count`.
        """
        width_factor = min(4, max(1, 32 * column_count / row_count))
        defaults = {
            "dropout": min(0.5, 800 / row_count),
            "weight_decay": width_factor * min(8, 5000 / row_count * (1 + 1000 / row_count)),
        }
        return self.model_copy(update={name: value for name, value in defaults.items() if getattr(self, name) is None})


class ScoreNetworkConfig(StageConfig):
    """The score network's dimensions and training."""

    batch_size: PositiveInt = 128
    weight_decay: NonNegativeFloat = 0.1
    depth: PositiveInt = 2
    """The number of U-Net levels. Each halves the width of a dense U-Net, or the side of a convolutional one."""
    blocks: PositiveInt = 1
    """The number of residual blocks per level, in the U-Net's encoder and again in its decoder."""
    width: PositiveInt = 128
    """The width of the top level, or its channel count."""
    time_embedding: PositiveInt = 32
    """The width of the embedding of the diffusion time."""


class GanConfig(StageConfig):
    """The dimensions and adversarial training of the GAN baselines."""

    epochs: PositiveFloat | None = 1000
    batch_size: Annotated[int, Field(ge=2)] = 1000
    learning_rate: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 0.001
    blocks: PositiveInt = 3
    """The number of residual blocks in the generator. Each has the latent's width."""
    discriminator_widths: list[PositiveInt] = Field(default=[256, 128], min_length=1)
    """The width of each hidden layer of the discriminator."""
    discriminator_steps: PositiveInt = 2
    """The number of discriminator updates per generator update."""
    gradient_penalty: NonNegativeFloat = 10
    """The weight of the gradient penalty. Only medWGAN uses it."""


class SamplerConfig(FrozenModel):
    """The solver of the reverse diffusion process."""

    method: Literal["probability-flow", "euler-maruyama", "predictor-corrector"] = "probability-flow"
    """`probability-flow` solves the ODE. The others solve the reverse SDE, without and with a Langevin corrector."""
    steps: PositiveInt | None = None
    """The number of solver steps; null for the method's and preset's default. The corrector doubles a step's cost."""
    signal_to_noise: Annotated[float, Field(gt=0, le=0.5)] = 0.16
    """Determines the step size of the Langevin corrector."""


@dataclass(frozen=True)
class PresetSpec:
    """A preset's model, defaults and capabilities. Callers test a capability, never the preset's name."""

    architecture: Architecture
    section_defaults: Mapping[str, Any]
    """For each section of `ModelConfig`, the defaults that differ from those of the section's class."""
    supports_histories: bool = False
    """Whether the model can generate a visit conditional on the patient's earlier visits."""
    supports_conditioning: bool = False
    """Whether the model can generate rows conditional on some values, for cohorts and imputation."""


_PAPER_AUTOENCODER_DEFAULTS = {"epochs": 20, "batch_size": 256, "learning_rate": 0.001, "weight_decay": 0.0001}
_PAPER_UNET_DEFAULTS = {
    "epochs": 200,
    "batch_size": 256,
    "learning_rate": 0.001,
    "weight_decay": 0,
    "depth": 3,
    "width": 128,
}
_PAPER_DEFAULTS = {
    "autoencoder": _PAPER_AUTOENCODER_DEFAULTS | {"embedding_size": 144},
    "score": _PAPER_UNET_DEFAULTS | {"blocks": 2, "time_embedding": 512},
    "sampler": {"method": "euler-maruyama"},
}
_PAPER_ED_DEFAULTS = _PAPER_DEFAULTS | {"score": _PAPER_UNET_DEFAULTS | {"blocks": 3, "time_embedding": 512}}
_GAN_DEFAULTS = {"autoencoder": _PAPER_AUTOENCODER_DEFAULTS | {"embedding_size": 128}}

PRESETS: dict[str, PresetSpec] = {
    "default": PresetSpec("latent-diffusion", {}, supports_histories=True, supports_conditioning=True),
    "paper": PresetSpec("paper-latent-diffusion", _PAPER_DEFAULTS),
    "paper-ed": PresetSpec("paper-latent-diffusion", _PAPER_ED_DEFAULTS),
    "paper-no-autoencoder": PresetSpec("paper-data-space-diffusion", _PAPER_ED_DEFAULTS),
    "medgan": PresetSpec("medgan", _GAN_DEFAULTS),
    "medwgan": PresetSpec("medwgan", _GAN_DEFAULTS),
    "medbgan": PresetSpec("medbgan", _GAN_DEFAULTS),
}


class ModelConfig(FrozenModel):
    """A preset, and the settings that override its defaults."""

    preset: str = "default"
    """The model and its defaults: `default`, or the name of one of the paper's models or baselines."""
    autoencoder: AutoencoderConfig = Field(default_factory=AutoencoderConfig, validate_default=True)
    """The autoencoder, which is trained first."""
    score: ScoreNetworkConfig = Field(default_factory=ScoreNetworkConfig, validate_default=True)
    """The score network of a diffusion preset."""
    gan: GanConfig = Field(default_factory=GanConfig, validate_default=True)
    """The generator and discriminator of a GAN preset."""
    sampler: SamplerConfig = Field(default_factory=SamplerConfig, validate_default=True)
    """The solver of a diffusion preset. `Synthesizer.load` can change it after training."""
    partial_rows: UnitFraction = 0.25
    """The fraction of the score network's training rows that are partly observed, so that it learns conditioning."""

    @property
    def preset_spec(self) -> PresetSpec:
        """The entry of `preset` in `PRESETS`, which declares its capabilities."""
        return PRESETS[self.preset]

    @field_validator("preset")
    @classmethod
    def _validate_preset_name(cls, name: str) -> str:
        if name not in PRESETS:
            raise ValueError(f"there is no preset {name!r}. The presets are {', '.join(PRESETS)}")
        return name

    @field_validator("autoencoder", "score", "gan", "sampler", mode="wrap")
    @classmethod
    def _apply_preset_defaults(
        cls, overrides: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> FrozenModel:
        """Fill a section with the preset's defaults. They remain unset, so that another preset can replace them."""
        if isinstance(overrides, FrozenModel):
            overrides = overrides.model_dump(exclude_unset=True)
        if not isinstance(overrides, Mapping):
            return validate(overrides)
        defaults = PRESETS[info.data.get("preset", "default")].section_defaults.get(str(info.field_name), {})
        section = validate({**defaults, **overrides})
        return type(section).model_construct(_fields_set=set(overrides), **dict(section))

    @model_validator(mode="after")
    def _validate_unet_width(self) -> Self:
        depth = self.score.depth
        min_width = MIN_UNET_LEVEL_WIDTH << (depth - 1)
        has_dense_unet = self.preset_spec.architecture == "latent-diffusion"
        if has_dense_unet and self.score.width < min_width:
            raise ValueError(
                f"score.depth={depth} needs a score.width of {min_width} or more, but score.width={self.score.width}"
            )
        return self
