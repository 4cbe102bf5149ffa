"""`scoehr review make` and `scoehr review score`: the blinded review by clinicians."""

import json
from typing import Annotated, Any

from typer import Argument, Option, Typer

from scoehr.cli import options
from scoehr.cli.evaluate import SyntheticArgument, TrainOption
from scoehr.review import MAX_REVIEWER_COUNT

app = Typer(
    description="Have clinicians rate real and synthetic records without knowing which are which.", no_args_is_help=True
)

_AGGREGATION_LABELS = {"all": "by every reviewer", "majority": "by the majority", "any": "by at least one"}


@app.command("make")
def run_review_make_command(
    synthetic: SyntheticArgument,
    train: TrainOption,
    out: options.OutputDirectoryOption,
    reviewers: Annotated[
        int, Option(ge=1, le=MAX_REVIEWER_COUNT, metavar="N", description="The number of workbooks.")
    ] = 3,
    records: Annotated[int, Option(ge=5, metavar="N", description="Real records, and as many synthetic ones.")] = 100,
    complaint: Annotated[
        list[str] | None,
        Option(metavar="COL[=VALUE]", description="Sample only matching rows. Repeat it to allow several."),
    ] = None,
    schema: options.SchemaFileOption = None,
    encoding: options.TextEncodingOption = None,
    sheet: options.SheetOption = None,
    seed: options.SeedOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Write a blinded workbook for each reviewer, and a separate key. The workbooks contain real records."""
    from scoehr.io.loading import ReadOptions
    from scoehr.review.workbooks import CONFIDENTIALITY_WARNING, UNBLINDING_KEY_FILENAME
    from scoehr.workflows.review import create_review

    record_count = create_review(
        synthetic,
        train,
        out,
        reviewer_count=reviewers,
        records_per_source=records,
        complaints=complaint or (),
        schema=schema,
        read_options=ReadOptions(encoding, sheet),
        seed=seed,
        overwrite=overwrite,
    )
    print(
        f"Wrote {record_count:,} records for each reviewer to {out}/workbooks."
        f" Do not give {out}/{UNBLINDING_KEY_FILENAME} to the reviewers."
    )
    print(f"Warning: {CONFIDENTIALITY_WARNING}")


@app.command("score")
def run_review_score_command(
    workbooks: Annotated[list[str], Argument(metavar="WORKBOOK...", description="The completed workbooks.")],
    key: Annotated[str, Option(metavar="FILE", description="The key that `review make` wrote.")],
    out: Annotated[str | None, Option(metavar="FILE", description="Also write the scores as JSON.")] = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Print the proportions of real and synthetic records rated realistic, with 95% intervals, and the agreement."""
    from scoehr.common.storage import stage_output
    from scoehr.review.scoring import score_ratings
    from scoehr.review.workbooks import read_ratings

    scores = score_ratings(read_ratings(workbooks, key))
    if out:
        with stage_output(out, overwrite) as staging_path:
            staging_path.write_text(json.dumps(scores, indent=1) + "\n", encoding="utf-8")
    print(*_format_review_scores(scores), sep="\n")


def _format_review_scores(scores: dict[str, Any]) -> list[str]:
    from scoehr.report.summary import format_estimate
    from scoehr.report.text_table import format_text_table

    rates_by_title = {_AGGREGATION_LABELS[name]: rates for name, rates in scores["aggregations"].items()}
    rates_by_title |= {f"by {reviewer}": rates for reviewer, rates in scores["reviewers"].items()}
    rows = [
        [
            title,
            format_estimate(rates["real"], ".0%"),
            format_estimate(rates["synthetic"], ".0%"),
            format_estimate(rates["difference"], "+z.0%"),
        ]
        for title, rates in rates_by_title.items()
    ]
    lines = [format_text_table(["Rated realistic", "real", "synthetic", "synthetic minus real"], rows)]
    agreement = scores["agreement"]
    if "undefined" in agreement:
        lines.append(f"Agreement is undefined, because {agreement['undefined']}.")
    else:
        kappa = format_estimate(agreement["kappa"], "z.2f")
        lines.append(f"Pairs of reviewers agree on {agreement['pairs']:.0%} of records. Fleiss's kappa is {kappa}.")
    sample_size_note = f"From {scores['cases']:,} records."
    if scores["unrated"]:
        sample_size_note += f" {scores['unrated']:,} more were excluded, because a reviewer did not rate them."
    return [*lines, sample_size_note]
