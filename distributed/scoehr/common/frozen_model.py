"""The immutable base class of configs, schemas and fitted state."""

from collections.abc import Mapping
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict

from scoehr.common.errors import translate_validation_errors


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @classmethod
    def from_yaml(cls, text: str | bytes, source: str) -> Self:
        """Parse and validate a YAML document.

        Args:
            text: The document.
            source: Its name in error messages, such as a file path.
        """
        with translate_validation_errors(source):
            return cls.model_validate(yaml.safe_load(text) or {})

    def to_yaml(self, **dump_options: Any) -> str:
        """Return the fields as YAML. `dump_options` are passed to pydantic's `model_dump`."""
        fields = self.model_dump(mode="json", **dump_options)
        return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, default_flow_style=None, width=1000)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As in pydantic, except that a key of `update` that names no field is an error instead of being ignored."""
        if update and not update.keys() <= type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} lacks one of the fields {list(update)}.")
        return super().model_copy(update=update, deep=deep)
