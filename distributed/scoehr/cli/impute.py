"""`scoehr impute`."""

from typing import Annotated

from typer import Option

from scoehr.cli import options
from scoehr.cli.overrides import build_compute_overrides


def run_impute_command(
    model: options.ModelArgument,
    data: options.DataArgument,
    out: options.OutputFileOption,
    draws: Annotated[
        int, Option(ge=1, metavar="N", description="Stack N completed tables, for multiple imputation.")
    ] = 1,
    best_guess: Annotated[bool, Option("--best-guess", description="Use a point estimate from many draws.")] = False,
    column: Annotated[
        list[str] | None, Option(metavar="COL", description="Fill only this column. May be repeated.")
    ] = None,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    seed: options.SeedOption = None,
    workers: options.WorkersOption = None,
    address: options.AddressOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Fill the missing values of a real table. The output contains real records."""
    from scoehr.synthesizer import Synthesizer

    synthesizer = Synthesizer.load(model, compute=build_compute_overrides(workers, address, device))
    synthesizer.impute_to(
        out,
        data,
        encoding=encoding,
        sheet=sheet,
        draws=draws,
        best_guess=best_guess,
        columns=column,
        seed=seed,
        overwrite=overwrite,
    )
    print(f"Wrote real records, with their missing values filled, to {out}. Do not release them.")
