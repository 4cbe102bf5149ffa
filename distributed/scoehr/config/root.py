"""The config that the command line, YAML files and Python share."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from scoehr.common.errors import translate_validation_errors
from scoehr.common.storage import PathOrUri, read_bytes
from scoehr.config.compute import ComputeConfig
from scoehr.config.model import ModelConfig
from scoehr.config.privacy import PrivacyConfig


class Config(ModelConfig):
    """All settings of a synthesizer."""

    version: Literal[1] = 1
    """The version of the config file format."""
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = 0
    """The seed of splits, initialization and training noise."""
    drop: list[str] = Field(default_factory=list)
    """Columns to exclude from the model and from the output."""
    target: str | None = None
    """The outcome, as `COL` or `COL=VALUE`. The model matches its associations, and the report analyzes it."""
    time: str | None = None
    """The follow-up time of a survival analysis. `target` is then the event indicator."""
    covariates: list[str] = Field(default_factory=list)
    """The predictors in the analysis of `target`. The model matches their associations, significant or not."""
    one_row_per_patient: bool = False
    """Train only on each patient's first visit."""
    max_minutes: PositiveFloat | None = None
    """A time limit on the training steps. A model that reaches it depends on the machine's speed."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The fraction of patients that `run` excludes from training and evaluates against."""
    max_cells_in_memory: PositiveInt = 200_000_000
    """`fit` streams a Parquet table or a Ray dataset that has more cells than this."""
    privacy: PrivacyConfig = PrivacyConfig()
    """The disclosure controls."""
    compute: ComputeConfig = ComputeConfig()
    """Workers and devices."""

    @model_validator(mode="after")
    def _validate_analysis(self) -> Self:
        if self.target is None and (self.time is not None or self.covariates):
            raise ValueError("`time` and `covariates` describe the analysis of an outcome, so they need a `target`")
        return self

    @classmethod
    def from_source(cls, source: "Config | Mapping[str, Any] | PathOrUri | None" = None, **overrides: Any) -> Self:
        """Return a validated config.

        Args:
            source: A config, a mapping, or the path of a YAML file.
            **overrides: Values that replace those of `source`. Mappings are merged, and None is ignored.
        """
        if isinstance(source, str | os.PathLike):
            source = cls.from_yaml(read_bytes(source), str(source))
        fields = source.model_dump(exclude_unset=True) if isinstance(source, Config) else dict(source or {})
        with translate_validation_errors("Settings"):
            return cls.model_validate(_merge_overrides(fields, overrides))

    def dump_portable_fields(self) -> dict[str, Any]:
        """Return the settings that determine results, as JSON types: all except `compute`."""
        return self.model_dump(mode="json", exclude={"compute"})


def _merge_overrides(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(fields)
    for name, value in overrides.items():
        if isinstance(value, Mapping):
            merged[name] = _merge_overrides(dict(merged.get(name) or {}), value)
        elif value is not None:
            merged[name] = value
    return merged
