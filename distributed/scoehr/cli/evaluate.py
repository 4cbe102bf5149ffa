"""`scoehr evaluate`."""

from typing import Annotated

from typer import Argument, Option

from scoehr.cli import options
from scoehr.cli.overrides import build_compute_overrides

SyntheticArgument = Annotated[
    str,
    Argument(
        metavar="SYNTHETIC",
        description="Any generator's output: a table, a directory of Parquet shards, or a database.",
    ),
]
TrainOption = Annotated[
    str, Option("--train", metavar="DATA", description="The real rows that the generator was trained on.")
]


def run_evaluate_command(
    synthetic: SyntheticArgument,
    train: TrainOption,
    holdout: Annotated[
        str, Option(metavar="DATA", description="Other patients, split off at random and never trained on.")
    ],
    out: options.OutputDirectoryOption,
    target: options.TargetOption = None,
    time: options.TimeOption = None,
    covariates: options.CovariatesOption = None,
    schema: options.SchemaFileOption = None,
    no_privacy_tests: options.NoPrivacyTestsOption = False,
    k: Annotated[int, Option("--k", ge=1, metavar="N", description="Report nothing that fewer patients share.")] = 5,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    seed: options.SeedOption = None,
    workers: options.WorkersOption = None,
    address: options.AddressOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Measure how useful a synthetic table or database is and whether it leaks. Writes metrics.json and report.html."""
    from scoehr.config.root import Config
    from scoehr.workflows.evaluate import evaluate_to_directory

    result = evaluate_to_directory(
        synthetic,
        out,
        Config.from_source(compute=build_compute_overrides(workers, address)).compute,
        overwrite,
        train=train,
        holdout=holdout,
        schema=schema,
        target=target,
        time=time,
        covariates=covariates or (),
        privacy_tests=not no_privacy_tests,
        k=k,
        seed=seed or 0,
        encoding=encoding,
        sheet=sheet,
    )
    print(result.format_summary(), f"Wrote report.html and metrics.json to {out}.", sep="\n")
