"""Fit one generator, sample from it, and write the timings. `peers.py` runs this in the generator's own environment.

python benchmarks/contender.py NAME TRAIN.parquet OUTPUT_DIRECTORY SEED MINUTES ROW_FACTOR
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd

FitFunction = Callable[[pd.DataFrame, int, float], Any]
"""Takes the training table, the seed and a time limit in minutes, and returns a model with `sample(row_count)`."""
MISSING_LABEL = "(missing)"
"""Stands for missing text, on which synthpop fails."""


def list_categorical_columns(table: pd.DataFrame) -> list[str]:
    """Return the names of the non-numeric and the binary columns of `table`."""
    return [name for name in table if not pd.api.types.is_numeric_dtype(table[name]) or table[name].nunique() <= 2]


def load_scoehr(**overrides: Any) -> FitFunction:
    """Import ScoEHR, and return a function that fits it with the config `overrides`."""
    from scoehr import Synthesizer

    return lambda train, seed, _: Synthesizer(seed=seed, quiet=True, **overrides).fit(train)


def load_gaussian_ablation() -> FitFunction:
    """Return ScoEHR with an untrained score network, which leaves the latent distribution standard normal."""
    return load_scoehr(score={"steps": 1, "learning_rate": 1e-12})


def load_argn() -> FitFunction:
    """Import TabularARGN, and return a function that fits it."""
    from mostlyai.engine import TabularARGN

    def fit_model(train: pd.DataFrame, seed: int, max_minutes: float) -> Any:
        encoding_types = dict.fromkeys(list_categorical_columns(train), "TABULAR_CATEGORICAL")
        model = TabularARGN(max_training_time=max_minutes, tgt_encoding_types=encoding_types, random_state=seed)
        model.fit(train)
        return model

    return fit_model


def load_synthpop() -> FitFunction:
    """Import synthpop, and return a function that fits its default sequence of decision trees."""
    from synthpop import Synthesiser

    def fit_model(train: pd.DataFrame, seed: int, _: float) -> Any:
        text_columns = train.select_dtypes(exclude="number")
        model = Synthesiser(random_seed=seed).fit(train.assign(**text_columns.fillna(MISSING_LABEL)))

        def sample_rows(row_count: int) -> pd.DataFrame:
            """Undo its conversion to float32, which turns 0.7 into 0.699999988 and would reveal every row."""
            synthetic = model.generate(row_count).replace(MISSING_LABEL, None)
            return synthetic.assign(**synthetic.select_dtypes("number").astype("float32").astype(str).astype(float))

        return SimpleNamespace(sample=sample_rows)

    return fit_model


GENERATOR_LOADERS = {
    "scoehr": load_scoehr,
    "gaussian": load_gaussian_ablation,
    "argn": load_argn,
    "synthpop": load_synthpop,
}


def restore_numeric_columns(train: pd.DataFrame, synthetic: pd.DataFrame) -> pd.DataFrame:
    """Convert the columns of `synthetic` that are numeric in `train` to numbers.

    TabularARGN returns flags as text, with `_RARE_` in columns where the flag is rarely set.
    """
    names = [name for name in train.select_dtypes("number") if not pd.api.types.is_numeric_dtype(synthetic[name])]
    return synthetic.assign(**{name: pd.to_numeric(synthetic[name].replace("_RARE_", "0")) for name in names})


@contextmanager
def record_duration(timings: dict[str, float], stage: str) -> Iterator[None]:
    """Store the wall and CPU seconds of the block in `timings`, under keys that start with `stage`."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    yield
    timings[f"{stage}_wall"] = time.perf_counter() - wall_start
    timings[f"{stage}_cpu"] = time.process_time() - cpu_start


def main() -> None:
    name, train_path, output_directory, seed, max_minutes, row_factor = sys.argv[1:]
    fit_model = GENERATOR_LOADERS[name]()  # imports are not timed
    train = pd.read_parquet(train_path)
    timings: dict[str, float] = {}
    with record_duration(timings, "fit"):
        model = fit_model(train, int(seed), float(max_minutes))
    with record_duration(timings, "sample"):
        synthetic = model.sample(int(row_factor) * len(train))
    restore_numeric_columns(train, synthetic).to_parquet(Path(output_directory) / "synthetic.parquet")
    if name == "scoehr":
        model.save(Path(output_directory) / "model", overwrite=True)
    (Path(output_directory) / "times.json").write_text(json.dumps(timings | {"rows": len(synthetic)}))


if __name__ == "__main__":
    main()
