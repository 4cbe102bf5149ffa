"""The exception that users see, and messages for other exceptions that cannot contain a patient's values."""

import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

import yaml
from pydantic import ValidationError

DEBUG_ENV_VAR = "SCOEHR_DEBUG"
_DEVICE_ERROR_PATTERN = re.compile(r"\b(CUDA|NCCL|ProcessGroupNCCL|CUBLAS_\w+|cuDNN|NVIDIA)\b")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class ScoehrError(Exception):
    """An error that the user can correct. The message names columns and parameters, never a patient's values."""


class UnrecoverableTrainingError(ScoehrError):
    """An error that every training worker raises at the same step, and that a restart would repeat."""


def is_device_error(error: BaseException) -> bool:
    """Return whether `error` comes from CUDA or NCCL. Those messages describe devices and kernels, not table cells."""
    is_torch_error = type(error) is RuntimeError or type(error).__module__.startswith("torch")
    return is_torch_error and _DEVICE_ERROR_PATTERN.search(str(error)) is not None


def describe_exception(error: BaseException) -> str:
    """Return a message for `error` that is safe to log.

    A library's message may quote a cell, so an unexpected exception is described only by its type and source line.
    """
    if isinstance(error, ScoehrError):
        return str(error)
    if is_device_error(error):
        return f"{type(error).__name__}: {str(error).strip()}"
    if error.args and isinstance(error.args[0], OSError):  # XlsxWriter wraps the operating system's error
        error = error.args[0]
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) + (f": {error.filename}" if error.filename else "") + "."
    if os.environ.get(DEBUG_ENV_VAR):
        return "".join(traceback.format_exception(error))
    source_lines = [
        f" at {Path(frame.filename).name}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_relative_to(_PACKAGE_DIRECTORY)
    ]
    return (
        f"an unexpected {type(error).__name__}{source_lines[-1] if source_lines else ''}. "
        f"Set {DEBUG_ENV_VAR}=1 for the traceback, which may quote patients' values."
    )


@contextmanager
def translate_validation_errors(source: str) -> Iterator[None]:
    """Convert pydantic and YAML errors in `source` to a one-line `ScoehrError` that names the field or line."""
    try:
        yield
    except ValidationError as error:
        messages = []
        for details in error.errors():
            field_path = ".".join(map(str, details["loc"])) or "top level"
            messages.append(f"{field_path}: {details['msg']}")
        raise ScoehrError(f"{source}: {'; '.join(messages)}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ScoehrError(f"{source} is not valid YAML" + (f" (line {mark.line + 1})" if mark else "")) from None


def require_columns(required_columns: Iterable[str], table_columns: Iterable[str], source: str) -> None:
    """Raise for the first required column that the table lacks.

    Args:
        required_columns: The column names that the user gave.
        table_columns: The column names of the table.
        source: The option that gave the names, such as `--drop`.
    """
    column_names = dict.fromkeys(table_columns)
    for name in required_columns:
        if name not in column_names:
            hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, column_names, n=1))
            raise ScoehrError(f"{source} names the column {name!r}, which the table does not have.{hint}")
