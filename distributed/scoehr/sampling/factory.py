"""Validate a sampling or imputation request, and create the sampler that serves it."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict

import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.common.seeding import SampleSeed, SeedSequence
from scoehr.config.root import Config
from scoehr.io.loading import ReadOptions, TableSource, load_table
from scoehr.sampling.conditional_model import require_conditioning_support
from scoehr.sampling.conditions.parser import ConditionSpec
from scoehr.sampling.conditions.strata import BalanceSpec
from scoehr.sampling.importance.cohort_sampler import create_conditional_sampler
from scoehr.sampling.imputation.imputation_sampler import IMPUTATION_INDEX_COLUMN, CompletionSampler
from scoehr.sampling.imputation.partial_table import PartialTable
from scoehr.sampling.row_sampler import MessageCallback, RowSampler
from scoehr.sampling.sequences.patient_sampler import PatientSampler
from scoehr.serialization.artifact import ModelArtifact

REAL_RECORDS_WARNING = (
    "The result contains REAL RECORDS with their missing values imputed. "
    "It is not synthetic: protect it as you do the input."
)
GIVEN_VALUES_WARNING = (
    "The given values are copied unchanged: if they come from real patients, the result is not synthetic."
)


class SampleOptions(TypedDict, total=False):
    """The keyword arguments of `Synthesizer.sample`."""

    seed: int | None
    """The same seed gives the same rows. Without a seed, every call gives new rows."""
    patients: int | None
    """The number of patients to generate, instead of a row count."""
    encoding: str | None
    """The character encoding of `given`, if it is a text file."""
    sheet: str | None
    """The worksheet of `given`, if it is a workbook."""
    one_row_per_patient: bool
    """Generate only each patient's first visit."""
    where: ConditionSpec | None
    """Conditions on every row, such as `["race=Asian", "age>=65"]` or `{"race": "Asian", "age": (65, None)}`."""
    balance: BalanceSpec | None
    """A column whose categories get equal weights, or explicit weights, as in `{"sex": {"F": 0.7, "M": 0.3}}`."""
    given: TableSource | None
    """Partially observed rows to complete, instead of a row count."""


class ImputationOptions(TypedDict, total=False):
    """The keyword arguments of `Synthesizer.impute`."""

    seed: int | None
    """The same seed gives the same values. Without a seed, every call gives new values."""
    draws: int
    """The number of imputations. If it exceeds 1, the tables are concatenated, and a first column numbers them."""
    best_guess: bool
    """Impute a point estimate from many samples. Its error is lower than one sample's, but it understates variance."""
    columns: Sequence[str] | None
    """Impute only these columns."""
    encoding: str | None
    """The character encoding of the data, if it is a text file."""
    sheet: str | None
    """The worksheet of the data, if it is a workbook."""


def create_sampler(
    artifact: ModelArtifact,
    config: Config,
    row_count: int | None,
    options: SampleOptions,
    seed_sequence: SeedSequence,
    log_message: MessageCallback,
) -> RowSampler:
    """Create the sampler for a call of `Synthesizer.sample`.

    Args:
        artifact: The trained model.
        config: Supplies the device.
        row_count: The number of rows, or None if `options` has `patients` or `given`.
        options: The keyword arguments of the call.
        seed_sequence: Supplies the seed if `options` has none.
        log_message: Receives warnings for the user.
    """
    _validate_keywords(options, SampleOptions.__annotations__)
    seed = resolve_seed(options, seed_sequence)
    device = config.compute.device
    where = options.get("where")
    balance = options.get("balance")
    given_data = options.get("given")
    patient_count = options.get("patients")
    if row_count is not None and patient_count is not None:
        raise ScoehrError("Specify --rows or --patients, not both.")

    if given_data is not None:
        if row_count is not None or patient_count is not None or where or balance:
            raise ScoehrError(
                "--given generates one row for each input row, "
                "and cannot be combined with --rows, --patients, --where or --balance."
            )
        require_conditioning_support(artifact.metadata.config)
        table = load_table(given_data, _get_read_options(options))
        partial_table = PartialTable.prepare_completion(table, artifact.metadata.codec, log_message)
        log_message(GIVEN_VALUES_WARNING)
        return CompletionSampler(artifact, len(partial_table.arrow_table), seed, device, partial_table)

    is_patient_count = patient_count is not None
    count = validate_count(patient_count, "patients") if is_patient_count else validate_count(row_count, "rows")
    sampler = RowSampler(artifact, count, seed, device)
    if artifact.metadata.codec.sequence_statistics:
        first_visit_only = options.get("one_row_per_patient", False)
        sampler = PatientSampler(artifact, count, seed, device, is_patient_count, first_visit_only)
    if where or balance:
        return create_conditional_sampler(sampler, where or (), balance, log_message)
    return sampler


def create_imputation_sampler(
    artifact: ModelArtifact,
    config: Config,
    data: TableSource,
    options: ImputationOptions,
    seed_sequence: SeedSequence,
    log_message: MessageCallback,
) -> RowSampler:
    """Create the sampler for a call of `Synthesizer.impute`.

    Args:
        artifact: The trained model.
        config: Supplies the device.
        data: The table with missing values.
        options: The keyword arguments of the call.
        seed_sequence: Supplies the seed if `options` has none.
        log_message: Receives warnings for the user.
    """
    _validate_keywords(options, ImputationOptions.__annotations__)
    seed = resolve_seed(options, seed_sequence)
    imputation_count = validate_count(options.get("draws", 1), "draws")
    use_point_estimate = options.get("best_guess", False)
    if imputation_count > 1 and use_point_estimate:
        raise ScoehrError(
            f"--best-guess gives one point estimate, and cannot be combined with --draws {imputation_count}."
        )
    table = load_table(data, _get_read_options(options))
    if imputation_count > 1 and IMPUTATION_INDEX_COLUMN in table.column_names:
        raise ScoehrError(
            f"--draws {imputation_count} adds a column {IMPUTATION_INDEX_COLUMN!r}, which the table already has. "
            "Rename the table's column."
        )
    require_conditioning_support(artifact.metadata.config)
    requested_columns = options.get("columns") or ()
    column_names = [requested_columns] if isinstance(requested_columns, str) else requested_columns
    partial_table = PartialTable.prepare_imputation(table, artifact.metadata.codec, column_names, log_message)
    log_message(REAL_RECORDS_WARNING)
    return CompletionSampler(
        artifact,
        imputation_count * len(table),
        seed,
        config.compute.device,
        partial_table,
        is_imputation=True,
        use_point_estimate=use_point_estimate,
    )


def complete_table(artifact: ModelArtifact, table: pa.Table) -> pa.Table:
    """Complete the rows of `table` with `artifact`, in this process and without messages, for the privacy test."""
    partial_table = PartialTable.prepare_completion(table, artifact.metadata.codec, lambda _: None)
    sampler = CompletionSampler(artifact, len(table), SampleSeed(artifact.metadata.config.seed), "cpu", partial_table)
    return pa.concat_tables(chunk for chunk, _ in sampler.sample_chunks_locally())


def resolve_seed(options: SampleOptions | ImputationOptions, seed_sequence: SeedSequence) -> SampleSeed:
    """Return the seed in `options`, or else the next one of `seed_sequence`."""
    seed = options.get("seed")
    if seed is None:
        return seed_sequence.generate_seed()
    return SampleSeed(Config.from_source(seed=seed).seed)  # Config validates the seed


def _get_read_options(options: SampleOptions | ImputationOptions) -> ReadOptions:
    return ReadOptions(options.get("encoding"), options.get("sheet"))


def validate_count(count: object, parameter_name: str) -> int:
    """Return `count` as a positive integer, or raise an error that names `parameter_name`."""
    if not isinstance(count, Integral) or count < 1:
        raise ScoehrError(f"The number of {parameter_name} must be a whole number, 1 or more.")
    return int(count)


def _validate_keywords(options: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    """Reject unknown keywords, so that a misspelled `where` does not give unconditional rows."""
    if unknown_keywords := options.keys() - keywords.keys():
        raise TypeError(f"Unexpected keyword {min(unknown_keywords)!r}. The keywords are {', '.join(keywords)}.")
