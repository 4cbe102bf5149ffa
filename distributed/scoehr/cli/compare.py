"""`scoehr compare`."""

from typing import Annotated

from typer import Option

from scoehr.cli import options
from scoehr.cli.overrides import build_compute_overrides


def run_compare_command(
    data: options.DataArgument,
    out: options.OutputDirectoryOption,
    preset: Annotated[
        list[str] | None,
        Option(
            "--preset",
            metavar="NAME",
            description="A preset to train. May be repeated. By default, `default` and the GANs.",
        ),
    ] = None,
    config: Annotated[
        list[str] | None, Option("--config", metavar="FILE", description="A model's settings in YAML. May be repeated.")
    ] = None,
    target: options.TargetOption = None,
    time: options.TimeOption = None,
    covariates: options.CovariatesOption = None,
    set_rows: Annotated[
        int, Option(ge=30, le=10_000, metavar="N", description="Rows in each of the five sets that are scored.")
    ] = 10_000,
    schema: options.SchemaFileOption = None,
    drop: options.DropOption = None,
    max_minutes: options.MaxMinutesOption = None,
    resume: options.ResumeOption = False,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    seed: options.SeedOption = None,
    workers: options.WorkersOption = None,
    address: options.AddressOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Train several models on one split, and write the paper's tables and its Figure 3."""
    from scoehr.common.errors import ScoehrError
    from scoehr.io.loading import ReadOptions
    from scoehr.report.comparison import render_comparison_markdown
    from scoehr.workflows import compare

    compute = build_compute_overrides(workers, address, device)
    configs = compare.load_comparison_configs(
        preset or (),
        config or (),
        target=target,
        time=time,
        covariates=covariates,
        drop=drop,
        max_minutes=max_minutes,
        seed=seed,
        compute=compute,
    )
    comparison = compare.compare_models(
        configs,
        data,
        out,
        schema=schema,
        subsample_size=set_rows,
        read_options=ReadOptions(encoding, sheet),
        resume=resume,
        overwrite=overwrite,
    )
    print(render_comparison_markdown(comparison))
    if comparison["failed"]:
        raise ScoehrError(f"Not every model could be trained. The results of the others are in {out}.")
    print(f"The table and Figure 3 are in {out}. Keep {out}/{compare.MODELS_DIRECTORY} confidential.")
