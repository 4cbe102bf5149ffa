"""`scoehr tune`."""

from typing import Annotated

from typer import Option

from scoehr.cli import options
from scoehr.cli.overrides import build_compute_overrides, build_config_overrides


def run_tune_command(
    data: options.DatabaseArgument,
    out: options.OutputDirectoryOption,
    space: Annotated[
        str, Option(metavar="quick|wide|paper|FILE", description="The settings to search among.")
    ] = "quick",
    trials: Annotated[
        int, Option(ge=1, metavar="N", description="How many to run, including the starting settings.")
    ] = 12,
    finalists: Annotated[int, Option(ge=1, metavar="N", description="The best trials to score again.")] = 2,
    repeats: Annotated[int, Option(ge=2, metavar="N", description="Other seeds and folds for each finalist.")] = 4,
    workers_per_trial: Annotated[int, Option(ge=1, metavar="N", description="More than one nests Ray Train.")] = 1,
    target: options.TargetOption = None,
    time: options.TimeOption = None,
    covariates: options.CovariatesOption = None,
    no_privacy_tests: options.NoPrivacyTestsOption = False,
    schema: options.SchemaFileOption = None,
    drop: options.DropOption = None,
    config: options.ConfigFileOption = None,
    preset: options.PresetOption = None,
    resume: options.ResumeOption = False,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    seed: options.SeedOption = None,
    workers: Annotated[int | None, Option(metavar="N", description="CPUs or GPUs to use; by default all.")] = None,
    address: options.AddressOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Search for better settings with Ray Tune and Optuna. Writes the best model, its config and the trials."""
    from scoehr.common.errors import ScoehrError
    from scoehr.config.root import Config
    from scoehr.io.loading import ReadOptions
    from scoehr.tuning.search_space import SearchSpace, apply_hyperparameters
    from scoehr.workflows import tune

    plan = tune.SearchPlan(SearchSpace.from_source(space), trials, finalists, repeats, workers_per_trial)
    overrides = build_config_overrides(
        target=target,
        time=time,
        covariates=covariates,
        drop=drop,
        preset=preset,
        seed=seed,
        no_privacy_tests=no_privacy_tests,
        compute=build_compute_overrides(workers, address, device),
    )
    base_config = apply_hyperparameters(Config.from_source(config), plan.search_space.fixed_values)
    starting_config = Config.from_source(base_config, **overrides)
    summary, verdict = tune.tune_hyperparameters(
        starting_config,
        plan,
        options.get_data_source(data),
        out,
        schema=schema,
        read_options=ReadOptions(encoding, sheet),
        resume=resume,
        overwrite=overwrite,
    )
    print(summary, f"Wrote the model, best.yaml and trials.csv to {out}.", sep="\n")
    if verdict.flagged:
        raise ScoehrError(verdict.text)
    print(verdict.text)
