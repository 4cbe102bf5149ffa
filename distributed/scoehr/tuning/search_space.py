"""A search space: for any path in the config, a list of choices, a range, or one fixed value.

The choice `null` keeps the value of the starting settings.
"""

from dataclasses import dataclass
from functools import reduce
from importlib import resources
from typing import Annotated, Any, Self

import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import Discriminator, Field, Tag, TypeAdapter, model_validator

from scoehr.common.errors import ScoehrError, translate_validation_errors
from scoehr.common.frozen_model import FrozenModel
from scoehr.common.storage import PathOrUri, read_bytes
from scoehr.config.model import ModelConfig
from scoehr.config.root import Config

BUILTIN_SEARCH_SPACES = ("quick", "wide", "paper")
type HyperparameterValue = bool | int | float | str
type Hyperparameters = dict[str, Any]
"""Values by their dotted path in the config, such as `score.depth`."""


class HyperparameterRange(FrozenModel):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 with log")
        return self


_SearchSpaceEntry = Annotated[
    Annotated[HyperparameterRange, Tag("range")]
    | Annotated[list[HyperparameterValue | None], Field(min_length=1), Tag("choices")]
    | Annotated[HyperparameterValue, Tag("value")],
    Discriminator(lambda entry: {dict: "range", list: "choices"}.get(type(entry), "value")),
]


@dataclass(frozen=True)
class SearchSpace:
    fixed_values: Hyperparameters
    distributions: dict[str, BaseDistribution]

    @classmethod
    def from_source(cls, source: PathOrUri) -> Self:
        """Read the space that `source` names: a YAML file, or one of `BUILTIN_SEARCH_SPACES`."""
        if source in BUILTIN_SEARCH_SPACES:
            content = (resources.files(__package__) / "spaces" / f"{source}.yaml").read_bytes()
        else:
            content = read_bytes(source)
        with translate_validation_errors(str(source)):
            entries = TypeAdapter(dict[str, _SearchSpaceEntry]).validate_python(yaml.safe_load(content))
        varied = {path: entry for path, entry in entries.items() if isinstance(entry, HyperparameterRange | list)}
        if not varied:
            raise ScoehrError(f"{source} has no list or range, so there is nothing to search.")
        fixed_values = {path: entry for path, entry in entries.items() if path not in varied}
        config = apply_hyperparameters(Config(), fixed_values)
        distributions = {path: _build_distribution(path, entry, config, source) for path, entry in varied.items()}
        return cls(fixed_values, distributions)

    def get_hyperparameters(self, config: Config) -> Hyperparameters:
        """Return the values in `config` of the searched settings."""
        return {path: reduce(getattr, path.split("."), config) for path in self.distributions}

    def filter_supported_values(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """Return those of `hyperparameters` that the space could propose. The starting settings may have others."""
        return {
            path: value for path, value in hyperparameters.items() if _is_supported(self.distributions[path], value)
        }


def apply_hyperparameters(config: Config, hyperparameters: Hyperparameters) -> Config:
    """Return `config` with the values of `hyperparameters`, or raise if they form an invalid combination."""
    overrides: dict[str, Any] = {}
    for path, value in hyperparameters.items():
        *section_names, name = path.split(".")
        section = overrides
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return Config.from_source(config, **overrides)


def _is_supported(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return value is not None and distribution.low <= value <= distribution.high


def _build_distribution(path: str, entry: Any, config: Config, source: PathOrUri) -> BaseDistribution:
    """Validate each value by itself. Combinations of values are validated when they are proposed."""
    *section_names, name = path.split(".")
    section: Any = config
    for section_name in section_names:
        section = getattr(section, section_name, None)
    # All trials must be scored on the same patients under the same protection, so only the networks' settings vary.
    is_network_setting = path.split(".")[0] in set(ModelConfig.model_fields) - {"preset"}
    if not (is_network_setting and isinstance(section, FrozenModel) and name in type(section).model_fields):
        raise ScoehrError(f"{source}: {path} is not a setting of the networks, such as score.depth.")
    adapter: TypeAdapter = TypeAdapter(type(section).model_fields[name].rebuild_annotation())
    with translate_validation_errors(f"{source}: {path}"):
        if isinstance(entry, list):
            return CategoricalDistribution(list(dict.fromkeys(map(adapter.validate_python, entry))))
        low = adapter.validate_python(entry.low)
        high = adapter.validate_python(entry.high)
    return (IntDistribution if isinstance(low, int) else FloatDistribution)(low, high, log=entry.log)
