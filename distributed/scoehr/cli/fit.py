"""`scoehr fit`."""

from scoehr.cli import options
from scoehr.cli.overrides import build_compute_overrides, build_config_overrides


def run_fit_command(
    data: options.DatabaseArgument,
    out: options.OutputDirectoryOption,
    target: options.TargetOption = None,
    time: options.TimeOption = None,
    covariates: options.CovariatesOption = None,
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
    """Train a model on a table or a database and save it. It contains no rows, but treat it as confidential."""
    from scoehr.synthesizer import Synthesizer
    from scoehr.workflows.fit import fit_and_save_model

    overrides = build_config_overrides(
        target=target,
        time=time,
        covariates=covariates,
        drop=drop,
        one_row_per_patient=one_row_per_patient,
        preset=preset,
        max_minutes=max_minutes,
        seed=seed,
        age_cap=age_cap,
        date_precision=date_precision,
        compute=build_compute_overrides(workers, address, device, log_directory),
    )
    synthesizer = Synthesizer(config, **overrides)
    fit_and_save_model(
        synthesizer,
        options.get_data_source(data),
        out,
        schema=schema,
        encoding=encoding,
        sheet=sheet,
        resume=resume,
        overwrite=overwrite,
    )
    print(f"Wrote the model to {out}. {synthesizer.verdict.text}")
