"""`scoehr prepare codes | mimic | yale-ed`: convert a source dataset into one training table."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from scoehr.cli import options

if TYPE_CHECKING:
    from scoehr.datasets import PreparedDataset

app = Typer(
    description="Convert a long table of codes, MIMIC or the Yale table into a training table.", no_args_is_help=True
)


@app.command("codes")
def run_prepare_codes_command(
    source: Annotated[str, Argument(metavar="SOURCE", description="A table with a row for each code of each patient.")],
    out: options.OutputFileOption,
    patient: Annotated[str | None, Option(metavar="COL", description="The patient key. Inferred by default.")] = None,
    code: Annotated[str | None, Option(metavar="COL", description="The column of codes. Inferred by default.")] = None,
    version: Annotated[
        str | None, Option(metavar="COL", description="The column with each code's ICD version.")
    ] = None,
    system: Annotated[
        Literal["icd9", "icd10", "other"] | None, Option(description="The system of all the codes.")
    ] = None,
    patients: Annotated[
        str | None, Option(metavar="FILE", description="A table to join, with a row for each patient.")
    ] = None,
    representation: Annotated[
        Literal["flags", "counts", "list"], Option("--as", description="How to write the codes.")
    ] = "flags",
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Pivot a long table of codes to one row per patient. ICD codes are grouped to three characters."""
    from scoehr.datasets.code_pivot import prepare_codes
    from scoehr.io.loading import ReadOptions, load_table

    def prepare_dataset() -> "PreparedDataset":
        code_table = load_table(source, ReadOptions(encoding, sheet))
        patient_table = load_table(patients, ReadOptions(encoding)) if patients else None
        return prepare_codes(
            code_table,
            patient,
            code,
            version_column=version,
            code_system=system,
            patient_table=patient_table,
            representation=representation,
        )

    _write_prepared_table(prepare_dataset, out, overwrite)


@app.command("mimic")
def run_prepare_mimic_command(
    source: Annotated[str, Argument(metavar="SOURCE", description="The directory of MIMIC-III or MIMIC-IV.")],
    out: options.OutputFileOption,
    per: Annotated[Literal["patient", "admission"], Option(description="What one row represents.")] = "patient",
    counts: Annotated[
        bool, Option("--counts", description="Count each patient's codes instead of flagging them.")
    ] = False,
    outcome: Annotated[str | None, Option(metavar="COL", description="A column of ADMISSIONS to add.")] = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Convert MIMIC's diagnoses to a flag per code group and patient, as in the paper, or to a list per admission."""
    from scoehr.datasets.mimic import prepare_mimic

    _write_prepared_table(lambda: prepare_mimic(source, per, counts, outcome), out, overwrite)


@app.command("yale-ed")
def run_prepare_yale_ed_command(
    source: Annotated[str, Argument(metavar="SOURCE", description="The authors' .RData file, or a copy as a table.")],
    out: options.OutputFileOption,
    extra_groups: Annotated[
        list[str] | None,
        Option("--with", metavar="GROUP", description="Add triage, vitals, imaging, past-vitals or labs. Repeatable."),
    ] = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Select the column groups that the paper uses from the Yale emergency-department table."""
    from scoehr.datasets.yale_ed import prepare_yale

    _write_prepared_table(lambda: prepare_yale(source, extra_groups or ()), out, overwrite)


def _write_prepared_table(prepare_dataset: Callable[[], "PreparedDataset"], out: str, overwrite: bool) -> None:
    from scoehr.common.storage import stage_output
    from scoehr.io.files import get_writable_suffix, write_table

    get_writable_suffix(out)  # reject an unsupported format before reading the source
    with stage_output(out, overwrite) as staging_path:
        dataset = prepare_dataset()
        write_table(dataset.table, staging_path)
    row_count, column_count = dataset.table.shape
    print(
        *dataset.notes,
        f"Wrote {row_count:,} rows and {column_count:,} columns of real patients' data to {out}.",
        sep="\n",
    )
