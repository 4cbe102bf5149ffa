"""Options that several commands share. Paths are strings, because they may be URIs."""

from typing import Annotated

from typer import Argument, Option


def validate_persistent_output(output_path: str) -> str:
    """Return `output_path`, or raise if the command is a Ray job and the path would be deleted with it."""
    from scoehr.execution.factory import check_job_output_path

    check_job_output_path(output_path)
    return output_path


def get_data_source(paths: list[str]) -> str | list[str]:
    """Return the only one of `paths`, or else all of them, which are the tables of a database."""
    return paths[0] if len(paths) == 1 else paths


DataArgument = Annotated[str, Argument(metavar="DATA", description="The real patient table.")]
DatabaseArgument = Annotated[
    list[str],
    Argument(metavar="DATA", description="The real patient table, or a database: a directory, files or a workbook."),
]
ModelArgument = Annotated[
    str, Argument(metavar="MODEL", description="A model directory that `fit`, `run` or `tune` wrote.")
]
OutputFileOption = Annotated[
    str,
    Option(
        "--out",
        metavar="FILE",
        callback=validate_persistent_output,
        description="The file to write; its suffix sets the format.",
    ),
]
OutputDirectoryOption = Annotated[
    str, Option("--out", metavar="DIR", callback=validate_persistent_output, description="The directory to write.")
]
OverwriteOption = Annotated[bool, Option("--overwrite", description="Replace earlier output at --out.")]
TextEncodingOption = Annotated[
    str | None,
    Option("--encoding", metavar="NAME", description="The file's text encoding, such as cp1252, if not UTF-8."),
]
SheetOption = Annotated[str | None, Option("--sheet", metavar="NAME", description="The workbook sheet to read.")]

SchemaFileOption = Annotated[
    str | None, Option("--schema", metavar="FILE", description="Column kinds, as `inspect` writes them.")
]
ConfigFileOption = Annotated[
    str | None, Option("--config", metavar="FILE", description="Settings in YAML. Options override them.")
]
DropOption = Annotated[
    list[str] | None, Option("--drop", metavar="COL", description="Exclude this column. May be repeated.")
]
OneRowPerPatientOption = Annotated[
    bool, Option("--one-row-per-patient", description="Where patients have several visits, keep only their first.")
]
AgeCapOption = Annotated[
    int | None,
    Option("--age-cap", ge=1, metavar="YEARS", description="Report this age and all greater ones as this age."),
]
DatePrecisionOption = Annotated[
    str | None,
    Option("--date-precision", metavar="month|year", description="Truncate every date to its month or year."),
]
PresetOption = Annotated[str | None, Option("--preset", metavar="NAME", description="The model architecture.")]
MaxMinutesOption = Annotated[
    float | None, Option("--max-minutes", metavar="M", description="A time limit on training.")
]
ResumeOption = Annotated[bool, Option("--resume", description="Continue an interrupted run.")]
SeedOption = Annotated[
    int | None, Option("--seed", ge=0, metavar="N", description="The same seed gives the same result.")
]

TargetOption = Annotated[
    str | None,
    Option(
        "--target", metavar="COL[=VALUE]", description="The outcome to analyze. In a database, COL may be TABLE.COL."
    ),
]
TimeOption = Annotated[
    str | None,
    Option("--time", metavar="COL", description="The follow-up time. --target is then the event indicator."),
]
CovariatesOption = Annotated[
    list[str] | None,
    Option("--covariates", metavar="COL", description="A predictor in the analysis of --target. May be repeated."),
]
NoPrivacyTestsOption = Annotated[
    bool, Option("--no-privacy-tests", description="Run no test that compares synthetic rows with single real records.")
]

WorkersOption = Annotated[
    int | None, Option("--workers", metavar="N", description="Processes to use. More than one starts Ray.")
]
AddressOption = Annotated[
    str | None, Option("--address", metavar="HOST:PORT", description="A running Ray cluster to use.")
]
LogDirectoryOption = Annotated[
    str | None, Option("--log-directory", metavar="DIR", description="Write the training losses here, for TensorBoard.")
]
DeviceOption = Annotated[
    str | None, Option("--device", metavar="auto|cpu|cuda", description="By default a GPU, if there is one.")
]
