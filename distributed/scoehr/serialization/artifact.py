"""A trained model and its saved form: a directory of versioned JSON and safetensors, with no pickle and no rows."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from pyarrow.fs import FileType

from scoehr.common.errors import ScoehrError
from scoehr.common.frozen_model import FrozenModel
from scoehr.common.storage import PathOrUri, get_file_type, read_bytes, resolve_location, write_bytes
from scoehr.config.features import FeatureSpec
from scoehr.config.root import Config
from scoehr.models.base import GenerativeModel
from scoehr.models.registry import build_model
from scoehr.preprocessing.codec import TableCodec
from scoehr.serialization.migrations import migrate_model

FORMAT_VERSION = 3
METADATA_FILENAME = "model.json"
WEIGHTS_FILENAME = "weights.safetensors"


class PrivacyVerdict(FrozenModel):
    """The outcome of the privacy tests on a model's sample."""

    flagged: bool | None = None
    """None if the tests did not run or were inconclusive."""
    text: str = "Privacy was not assessed for this model."
    """The outcome in words."""
    sample_sha256: str | None = None
    """The SHA-256 of the file that `run` tested."""

    def describe_new_sample(self) -> str:
        """Return what the verdict means for a sample other than the one that was tested."""
        advice = "This output was not tested: check it with `scoehr evaluate` before releasing it."
        if self.flagged is None and "not assessed" in self.text:
            return f"{advice} {self.text}"
        tested_sample = "the sample drawn when the model was trained"
        if self.sample_sha256:
            tested_sample = f"the sample that `scoehr run` drew (SHA-256 {self.sample_sha256})"
        result = self.text if self.flagged else self.text.replace("the synthetic table", "that sample")
        return f"{advice} The privacy tests ran only on {tested_sample}. {result}"


class ModelMetadata(FrozenModel):
    """Everything in a model except its weights."""

    config: Config
    codec: TableCodec
    feature_spec: FeatureSpec
    patient_count: int = 0
    """The number of training patients, rounded down to two significant digits. With 0, every condition is rejected."""
    modified_cell_fractions: dict[str, float]
    """The fraction of each column's cells that disclosure control changed."""
    notes: list[str]
    verdict: PrivacyVerdict = PrivacyVerdict()

    def dump_portable_fields(self) -> dict[str, Any]:
        """Return the fields that are saved, as JSON types: all except `config.compute`."""
        return self.model_dump(mode="json", exclude={"config": {"compute"}})


@dataclass(frozen=True)
class ModelArtifact:
    metadata: ModelMetadata
    serialized_weights: bytes
    """The model's state dict, as safetensors."""

    def load_model(self) -> GenerativeModel:
        """Return the trained model, on the CPU."""
        model = build_model(self.metadata.feature_spec, self.metadata.config, 0)
        model.load_state_dict(safetensors.torch.load(self.serialized_weights))
        return model.requires_grad_(False)

    def replace_metadata(self, **fields: Any) -> Self:
        """Return a copy in which the given `fields` of the metadata are replaced."""
        return replace(self, metadata=self.metadata.model_copy(update=fields))

    def save_to_directory(self, directory: Path) -> None:
        """Write the model's two files to `directory`."""
        write_model_files(directory, self.metadata.dump_portable_fields(), self.serialized_weights)

    @classmethod
    def from_directory(cls, location: PathOrUri) -> Self:
        """Read the model of a single table at `location`."""
        fields, weights = read_model_files(location)
        with report_damaged_model(location):
            return cls(ModelMetadata.model_validate(fields), weights)


def write_model_files(directory: Path, fields: dict[str, Any], weights: bytes) -> None:
    """Write the metadata `fields`, with the format version and a checksum, and the `weights` to `directory`."""
    header = {"format_version": FORMAT_VERSION, "checksum": _compute_checksum(fields, weights)}
    write_bytes(directory / WEIGHTS_FILENAME, weights)
    write_bytes(directory / METADATA_FILENAME, json.dumps(header | fields).encode())


def read_model_files(location: PathOrUri) -> tuple[dict[str, Any], bytes]:
    """Return the metadata and the weights at `location`, verified and migrated to the current format."""
    directory = resolve_location(location)
    if get_file_type(f"{directory}/{METADATA_FILENAME}") != FileType.File:
        raise ScoehrError(f"There is no model at {location}: a model is a directory with a {METADATA_FILENAME}.")
    with report_damaged_model(location):
        fields = dict(json.loads(read_bytes(f"{directory}/{METADATA_FILENAME}")))
        format_version = fields.pop("format_version")
        if format_version > FORMAT_VERSION:
            raise ScoehrError(
                f"The model at {location} has format {format_version}, from a newer ScoEHR. Upgrade ScoEHR."
            )
        weights = read_bytes(f"{directory}/{WEIGHTS_FILENAME}")
        if fields.pop("checksum") != _compute_checksum(fields, weights):
            raise ValueError("The checksum differs.")
        return migrate_model(format_version, fields, weights)


@contextmanager
def report_damaged_model(location: PathOrUri) -> Iterator[None]:
    """Convert the errors of parsing the model at `location` to a `ScoehrError`."""
    try:
        yield
    except (ValueError, KeyError, TypeError):  # pydantic's ValidationError is a ValueError
        raise ScoehrError(f"The model at {location} is damaged: its files are not as they were saved.") from None


def _compute_checksum(fields: dict[str, Any], weights: bytes) -> str:
    return hashlib.sha256(json.dumps(fields).encode() + weights).hexdigest()
