"""`scoehr simulate`: write a simulated patient table."""

from typing import Annotated

from typer import Option

from scoehr.cli import options


def run_simulate_command(
    out: options.OutputFileOption,
    rows: Annotated[int, Option(ge=1, metavar="N", description="The number of patients.")] = 8000,
    seed: options.SeedOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Write a simulated emergency-department cohort for trying out ScoEHR. It describes no real person."""
    from scoehr.common.storage import stage_output
    from scoehr.datasets.simulated import simulate_emergency_visits
    from scoehr.io.dataframes import convert_frame_to_arrow
    from scoehr.io.files import write_table

    with stage_output(out, overwrite) as staging_path:
        cohort = simulate_emergency_visits(rows, seed or 0)
        write_table(convert_frame_to_arrow(cohort), staging_path)
    print(f"Wrote {rows:,} simulated patients to {out}.")
