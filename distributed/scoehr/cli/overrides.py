"""Convert command-line options to overrides of `Config`."""

from typing import Any


def build_compute_overrides(
    workers: int | None, address: str | None, device: str | None = None, log_directory: str | None = None
) -> dict[str, Any]:
    """Return the `compute` section for the options `workers`, `address`, `device` and `log_directory`."""
    return {"workers": workers, "address": address, "device": device, "log_directory": log_directory}


def build_config_overrides(
    *,
    one_row_per_patient: bool = False,
    no_privacy_tests: bool = False,
    age_cap: int | None = None,
    date_precision: str | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """Return the overrides for `Config.from_source`. An absent flag becomes None, which keeps the config's value.

    Args:
        one_row_per_patient: Whether `--one-row-per-patient` was passed.
        no_privacy_tests: Whether `--no-privacy-tests` was passed.
        age_cap: The value of `--age-cap`.
        date_precision: The value of `--date-precision`.
        **fields: Values of the `Config` fields that need no conversion.
    """
    privacy = {"tests": False if no_privacy_tests else None, "age_cap": age_cap, "date_precision": date_precision}
    return fields | {"one_row_per_patient": one_row_per_patient or None, "privacy": privacy}
