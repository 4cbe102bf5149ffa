"""`scoehr sample`."""

from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from scoehr.cli import options
from scoehr.cli.overrides import build_compute_overrides

if TYPE_CHECKING:
    from scoehr.sampling.factory import SampleOptions


def run_sample_command(
    model: options.ModelArgument,
    out: Annotated[
        str,
        Option(
            metavar="FILE|DIR/",
            callback=options.validate_persistent_output,
            description="A file, whose suffix sets the format, or a directory for Parquet shards or a database.",
        ),
    ],
    rows: Annotated[int | None, Option(ge=1, metavar="N", description="How many rows.")] = None,
    patients: Annotated[
        int | None, Option(ge=1, metavar="N", description="How many patients, with all their visits.")
    ] = None,
    datasets: Annotated[
        int | None,
        Option(ge=1, metavar="M", description="Write this many independent datasets, to combine their estimates."),
    ] = None,
    one_row_per_patient: options.OneRowPerPatientOption = False,
    where: Annotated[
        list[str] | None,
        Option(
            metavar="CONDITION",
            description="Such as race=Asian,Other, 'age>=65', age=18..40, 'lactate is missing' or 'codes has I50*'. "
            "May be repeated.",
        ),
    ] = None,
    balance: Annotated[
        str | None,
        Option(metavar="COL[=A:0.7,B:0.3]", description="Give a column's levels equal proportions, or these."),
    ] = None,
    given: Annotated[
        str | None, Option(metavar="FILE", description="Complete each of these partly filled rows.")
    ] = None,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    resume: options.ResumeOption = False,
    seed: options.SeedOption = None,
    workers: options.WorkersOption = None,
    address: options.AddressOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Generate synthetic rows from a saved model."""
    if rows is None and patients is None and given is None and datasets is None:
        raise BadParameter("Give --rows N, --patients N, --given FILE or --datasets M.")
    if datasets and resume:
        raise BadParameter("--datasets cannot be combined with --resume.")
    from scoehr.serialization.artifact import ModelMetadata
    from scoehr.synthesizer import Synthesizer

    synthesizer = Synthesizer.load(model, compute=build_compute_overrides(workers, address, device))
    metadata = synthesizer.trained_model.metadata
    sample_options: SampleOptions = {
        "patients": patients,
        "one_row_per_patient": one_row_per_patient,
        "seed": seed,
        "where": where,
        "balance": balance,
        "given": given,
        "encoding": encoding,
        "sheet": sheet,
    }
    if datasets:
        synthesizer.sample_datasets_to(out, datasets, rows, overwrite=overwrite, **sample_options)
    else:
        synthesizer.sample_to(out, rows, resume=resume, overwrite=overwrite, **sample_options)
    if given:
        description = f"the completed rows of {given}"
    elif rows is None:
        description = f"{patients or metadata.patient_count:,} synthetic patients"
    elif synthesizer.is_database:
        description = f"a synthetic database, with at most {rows:,} rows in its root table,"
    elif not isinstance(metadata, ModelMetadata) or metadata.codec.sequence_statistics:
        description = f"whole synthetic patients, in at most {rows:,} rows,"
    else:
        description = f"{rows:,} synthetic rows"
    if datasets:
        description = f"{datasets:,} datasets, each with {description.removesuffix(',')},"
    print(f"Wrote {description} to {out}. {synthesizer.verdict.describe_new_sample()}")
