"""The entry point of the `stagewise` command, which registers the subcommands and prints their errors."""

import importlib.metadata
import sys
import time
import warnings
from typing import Annotated

import typer

from stagewise.cli import doctor, generate, launch, merge, plan, schedule, train
from stagewise.cli.terminal import complain, is_first, say, warn
from stagewise.errors import PipelineError

_ERROR_DELAY_SECONDS = 20

app = typer.Typer(
    help="Train and run a PyTorch model that is cut into stages across processes and devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("train")(train.command)
app.command("generate")(generate.command)
app.command("merge")(merge.command)
app.command("plan")(plan.command)
app.command("schedule")(schedule.command)
app.command("launch", context_settings=launch.SETTINGS)(launch.command)
app.command("doctor")(doctor.command)


def _version(requested: bool) -> None:
    if requested:
        say(f"stagewise {importlib.metadata.version('stagewise')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version and exit.")] = False,
) -> None:
    pass


@app.command()
def demo(steps: Annotated[int, typer.Option(min=1)] = 60) -> None:
    """Train a small GPT across worker processes, check its gradients, and measure the speed-up."""
    from stagewise.cli import demo

    demo.main(steps)


def main() -> None:
    """Run the command. A mistake ends it with one message on standard error and status 1, without a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # type: ignore[assignment]
            app(prog_name="stagewise")
    except (PipelineError, OSError) as error:
        if not is_first():
            # Process 0 usually fails in the same way and says why. The launcher then ends this process while it sleeps.
            time.sleep(_ERROR_DELAY_SECONDS)
        complain(f"Error: {error}")
        sys.exit(1)
