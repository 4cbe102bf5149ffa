"""Convert a saved model from an earlier format to the current one.

The JSON keys of a format are the field names of `ModelMetadata` and its members, and the tensor keys are the attribute
names of the model's modules. Renaming one of them needs a new format, with a migration here.
"""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import safetensors.torch

from scoehr.serialization.key_maps import BASELINE_TENSOR_KEYS, DEFAULT_PRESET_TENSOR_KEYS, METADATA_KEY_MAPS


def migrate_model(format_version: int, metadata: dict[str, Any], weights: bytes) -> tuple[dict[str, Any], bytes]:
    """Return the metadata and weights in the current format.

    Args:
        format_version: The format in which the model was saved.
        metadata: The parsed `model.json`, without its version and checksum. It is modified in place.
        weights: The content of `weights.safetensors`.
    """
    if format_version < 2:
        _remove_inferred_null_key(metadata)
    if format_version < 3:
        _rename_metadata_keys(metadata)
        is_default_preset = metadata["config"]["preset"] == "default"
        weights = _rename_tensors(weights, DEFAULT_PRESET_TENSOR_KEYS if is_default_preset else BASELINE_TENSOR_KEYS)
    return metadata, weights


def _remove_inferred_null_key(metadata: dict[str, Any]) -> None:
    """Format 1 wrote `patient_key: null` where no key was found. Later formats write it only if the user stated it."""
    schema = metadata["codec"]["table_schema"]
    if schema["patient_key"] is None:
        del schema["patient_key"]


def _rename_metadata_keys(metadata: dict[str, Any]) -> None:
    for path, key_map in METADATA_KEY_MAPS.items():
        for fields in _find_objects(metadata, path.split(".") if path else []):
            for old_key in key_map.keys() & fields.keys():
                fields[key_map[old_key]] = fields.pop(old_key)


def _find_objects(node: Any, patterns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the JSON objects below `node` whose keys or list indices match `patterns`, one pattern per level."""
    if not isinstance(node, dict | list):
        return
    if patterns:
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if fnmatchcase(str(key), patterns[0]):
                yield from _find_objects(child, patterns[1:])
    elif isinstance(node, dict):
        yield node


def _rename_tensors(weights: bytes, key_map: Mapping[str, str]) -> bytes:
    renamed = {}
    for key, tensor in safetensors.torch.load(weights).items():
        components = [
            key_map.get(f"{parent}.{name}", key_map.get(name, name)) for parent, name in pairwise(["", *key.split(".")])
        ]
        renamed[".".join(components)] = tensor
    return safetensors.torch.save(renamed)
