"""`scoehr run`."""

from typing import Annotated

from typer import Option

from scoehr.cli import options
from scoehr.cli.overrides import build_compute_overrides, build_config_overrides


def run_pipeline_command(
    data: options.DatabaseArgument,
    out: options.OutputDirectoryOption,
    rows: Annotated[
        int | None, Option(ge=1, metavar="N", description="Rows (of the root table); by default as many as DATA.")
    ] = None,
    target: options.TargetOption = None,
    time: options.TimeOption = None,
    covariates: options.CovariatesOption = None,
    no_privacy_tests: options.NoPrivacyTestsOption = False,
    schema: options.SchemaFileOption = None,
    drop: options.DropOption = None,
    one_row_per_patient: options.OneRowPerPatientOption = False,
    age_cap: options.AgeCapOption = None,
    date_precision: options.DatePrecisionOption = None,
    config: options.ConfigFileOption = None,
    preset: options.PresetOption = None,
    max_minutes: options.MaxMinutesOption = None,
    resume: options.ResumeOption = False,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    seed: options.SeedOption = None,
    workers: options.WorkersOption = None,
    address: options.AddressOption = None,
    device: options.DeviceOption = None,
    log_directory: options.LogDirectoryOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Train on a table or a database, generate a synthetic one, and report on its utility and privacy."""
    from scoehr.common.errors import ScoehrError
    from scoehr.metrics.privacy.status import INCONCLUSIVE
    from scoehr.report.summary import DISCLOSURE_ADVICE, describe_disclosures
    from scoehr.workflows.release_files import RELEASE_DIRECTORY, REPORT_FILENAME
    from scoehr.workflows.run import run

    overrides = build_config_overrides(
        target=target,
        time=time,
        covariates=covariates,
        drop=drop,
        one_row_per_patient=one_row_per_patient,
        preset=preset,
        max_minutes=max_minutes,
        seed=seed,
        no_privacy_tests=no_privacy_tests,
        age_cap=age_cap,
        date_precision=date_precision,
        compute=build_compute_overrides(workers, address, device, log_directory),
    )
    result = run(
        options.get_data_source(data),
        out,
        rows=rows,
        schema=schema,
        config=config,
        encoding=encoding,
        sheet=sheet,
        resume=resume,
        overwrite=overwrite,
        **overrides,
    )
    evaluation = result.evaluation
    print(evaluation.format_summary())
    if evaluation.metrics["disclosures"]:
        raise ScoehrError(
            f"Nothing was released, because protected real values were found: "
            f"{describe_disclosures(evaluation.metrics['disclosures'])}. {DISCLOSURE_ADVICE}"
            f" See {out}/{REPORT_FILENAME}."
        )
    if evaluation.privacy_flagged:
        raise ScoehrError(f"The privacy tests flagged the sample, so it was not written. See {out}/{REPORT_FILENAME}.")
    subject = "database" if result.synthesizer.is_database else "table"
    print(f"The synthetic {subject} and its report are in {out}/{RELEASE_DIRECTORY}. Keep {out}/model confidential.")
    if evaluation.privacy_status == INCONCLUSIVE:
        print(f"The privacy tests were INCONCLUSIVE. Read the report before sharing the {subject}.")
