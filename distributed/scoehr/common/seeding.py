"""Seeds for sampling calls, and the named random streams that are derived from them."""

import secrets
import zlib
from dataclasses import dataclass
from enum import IntEnum, unique

import numpy as np

_SEED_BITS = 63
_GOLDEN_RATIO_MULTIPLIER = 0x9E3779B97F4A7C15
"""2**64 divided by the golden ratio, as in Fibonacci hashing."""


@unique
class RandomStream(IntEnum):
    """The first element of a `NoiseSource` key, which separates the noise of one procedure from that of the others.

    The values start at 2**32 to differ from training keys. Changing one changes the rows that every seed generates.
    """

    ROWS = 2**32
    COHORT_PILOT = 2**32 + 1
    COHORT_ROWS = 2**32 + 2
    IMPUTATION = 2**32 + 3
    PATIENTS = 2**32 + 8
    PATIENT_LEVEL_IMPUTATION = 2**32 + 9
    """Pairwise calibration uses this value too. Its keys have a different length, so the noise is independent."""
    CHILD_TABLES = 2**32 + 16


@dataclass(frozen=True)
class SampleSeed:
    """The seed of one sampling call. `is_explicit` is whether the caller passed it."""

    value: int
    is_explicit: bool = True

    def compute_offset(self, column_name: str, offset_count: int) -> int:
        """Return a non-negative offset below `offset_count` for the identifiers of `column_name`.

        Fibonacci hashing spreads consecutive seeds as far apart as possible.
        """
        column_hash = zlib.crc32(column_name.encode()) << 32
        hashed_seed = (self.value * _GOLDEN_RATIO_MULTIPLIER + column_hash) % 2**64
        return hashed_seed * offset_count >> 64


class SeedSequence:
    """Seeds for the calls that pass none: derived from `root_seed`, or from system entropy if that is None."""

    def __init__(self, root_seed: int | None) -> None:
        self._generator = None if root_seed is None else np.random.default_rng([root_seed, *b"sample"])

    def generate_seed(self) -> SampleSeed:
        """Return the next seed of the sequence."""
        value = secrets.randbits(_SEED_BITS) if self._generator is None else self._generator.integers(2**_SEED_BITS)
        return SampleSeed(int(value), is_explicit=False)
