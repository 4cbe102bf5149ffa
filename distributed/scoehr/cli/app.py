"""The `scoehr` command. Commands import the heavy libraries only when they run, so that `--help` is instant."""

import os
import signal
import sys

import typer

from scoehr.cli import compare, evaluate, fit, impute, inspect, prepare, review, run, sample, simulate, tune

app = typer.Typer(
    description="Train on a patient table and generate synthetic patients, with evidence of their utility and privacy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run_pipeline_command)
app.command("fit")(fit.run_fit_command)
app.command("sample")(sample.run_sample_command)
app.command("impute")(impute.run_impute_command)
app.command("inspect")(inspect.run_inspect_command)
app.command("evaluate")(evaluate.run_evaluate_command)
app.command("tune")(tune.run_tune_command)
app.command("compare")(compare.run_compare_command)
app.add_typer(review.app, name="review")
app.add_typer(prepare.app, name="prepare")
app.command("simulate")(simulate.run_simulate_command)


@app.callback()
def _configure_process() -> None:
    os.umask(0o077)  # files are owner-only until their owner changes that
    signal.signal(signal.SIGTERM, _handle_sigterm)


def _handle_sigterm(*_: object) -> None:
    """Clean up as on Ctrl-C, and ignore the signal if it is then repeated to the process group."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    """Run the command line, and print any error as one message that contains no patient's values."""
    try:
        app(prog_name="scoehr")
    except Exception as error:
        print(f"Error: {_describe_error(error)}", file=sys.stderr)
        sys.exit(1)


def _describe_error(error: Exception) -> str:
    from scoehr.common.errors import describe_exception

    if isinstance(error, MemoryError):
        from scoehr.common.limits import describe_memory_limit

        return f"The job needs more than {describe_memory_limit()}."
    return describe_exception(error)
