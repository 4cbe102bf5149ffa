"""Ablate the calibration steps: train once, then calibrate the same weights without each step in turn.

python benchmarks/calibration.py TABLE [--seed N] [--steps NAME ...]

It prints one JSON line for each variant. A table with visits also gets its sequence metrics.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pyarrow as pa

from scoehr import Config, Synthesizer
from scoehr.evaluation import evaluate, quality
from scoehr.preprocessing.prepare import load_and_prepare_table
from scoehr.training.calibration import pipeline
from scoehr.workflows.holdout import split_train_holdout

HOLDOUT_FRACTION = 0.3
SAMPLE_ROW_COUNT = 20_000


def main() -> None:
    all_steps = pipeline.CALIBRATION_STEPS
    step_names = [step.name for step in all_steps]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", nargs="+", choices=step_names, default=step_names)
    arguments = parser.parse_args()

    config = Config(seed=arguments.seed)
    table, schema = load_and_prepare_table(arguments.table, None, config)
    train, holdout = split_train_holdout(table, schema, HOLDOUT_FRACTION, 0, config.privacy.k)
    with tempfile.TemporaryDirectory() as directory:
        for omitted_name in [None, *arguments.steps]:
            pipeline.CALIBRATION_STEPS = tuple(step for step in all_steps if step.name != omitted_name)
            # The last checkpoint is saved before calibration, so every variant but the first only calibrates.
            model = Synthesizer(config, quiet=True).fit_prepared_table(train, schema, f"{directory}/checkpoint", True)
            synthetic = pa.concat_tables(model.sample_chunks(SAMPLE_ROW_COUNT, seed=arguments.seed))
            scores = quality(synthetic, train=train, validation=holdout, schema=schema, privacy_tests=False)
            result = {"table": arguments.table.name, "seed": arguments.seed, "without": omitted_name}
            result["detection"] = round(scores.detection, 4)
            if schema.visits:
                metrics = evaluate(synthetic, train=train, holdout=holdout, schema=schema, privacy_tests=False).metrics
                for row in metrics["histories"]:
                    result[row["title"]] = [row[group].get("value") for group in ("synthetic", "real")]
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
