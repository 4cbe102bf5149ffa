"""Compare the paper's method, its baselines and the default at one of two budgets, as in docs/benchmarks.md.

python benchmarks/paper.py ed.parquet --target disposition=Admit --ed --budget half-hour --out ed-tables
"""

import argparse

from scoehr import Config
from scoehr.report.comparison import render_comparison_markdown
from scoehr.workflows.compare import compare_models

GAN_PRESETS = ("medgan", "medbgan", "medwgan")
NARROW_SCORE_NETWORK = {"width": 16, "blocks": 1, "time_embedding": 32, "batch_size": 64}
SUBSAMPLE_SIZE_BY_BUDGET = {"half-hour": 2_000, "full": 10_000}


def get_config_overrides(preset: str, budget: str, is_ed_table: bool) -> dict:
    """Return the config overrides that fit a preset's training into a time budget.

    Args:
        preset: The preset name.
        budget: `half-hour` or `full`.
        is_ed_table: Whether the data is the emergency-department table.
    """
    if budget == "full" or preset == "default":
        return {}
    if preset in GAN_PRESETS:
        return {"max_minutes": 5, "gan": {"batch_size": 250}}
    if preset == "paper-no-autoencoder":
        # A sampler step costs five times as much, and Euler-Maruyama is inaccurate with only 20 steps.
        return {"max_minutes": 9, "score": NARROW_SCORE_NETWORK, "sampler": {"method": "probability-flow", "steps": 20}}
    return {"max_minutes": 12, "score": NARROW_SCORE_NETWORK, "sampler": {"steps": 100 if is_ed_table else 200}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--target", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--budget", choices=SUBSAMPLE_SIZE_BY_BUDGET, required=True)
    parser.add_argument("--ed", action="store_true", help="use the deeper network, and add the ablation")
    parser.add_argument("--preset", action="append", help="run only this preset; may be repeated")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    paper_presets = ["paper-ed", "paper-no-autoencoder"] if arguments.ed else ["paper"]
    presets = arguments.preset or [*GAN_PRESETS, *paper_presets, "default"]
    configs = {
        preset: Config.from_source(
            get_config_overrides(preset, arguments.budget, arguments.ed),
            preset=preset,
            holdout=0.3,
            target=arguments.target,
            compute={"workers": arguments.workers},
        )
        for preset in presets
    }
    comparison = compare_models(
        configs,
        arguments.data,
        arguments.out,
        subsample_size=SUBSAMPLE_SIZE_BY_BUDGET[arguments.budget],
        resume=True,
    )
    print(render_comparison_markdown(comparison))


if __name__ == "__main__":
    main()
