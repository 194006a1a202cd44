"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import io
import logging
import os
import sys

import typer

import gpusearch
from gpusearch.cli import (
    calibrations,
    duplicates,
    evaluations,
    galleries,
    inputs,
    scales,
    searches,
    serving,
    trials,
)
from gpusearch.cli.command import CheckedCommand
from gpusearch.cli.interrupts import Stopped, stoppable
from gpusearch.cli.terminal import NoticeHandler, notice, print_rejections
from gpusearch.errors import GpusearchError, RejectedError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, templates among them.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    trials.demo,
    galleries.enroll,
    searches.identify,
    searches.verify,
    serving.serve,
    galleries.index,
    duplicates.dedupe,
    calibrations.calibrate,
    evaluations.evaluate,
    scales.scale,
    galleries.info,
    galleries.delete,
    galleries.compact,
    galleries.check,
    galleries.export,
    inputs.encode,
    inputs.manifest,
    trials.synth,
):
    app.command(cls=CheckedCommand)(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Show the version and exit."),
) -> None:
    """Identify an iris among millions, on the GPU or the CPU."""
    if version or context.invoked_subcommand is None:
        print(f"gpusearch {gpusearch.__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    """Run one command, and return its exit status: 1 for a failure, 2 for a wrong command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Whatever the locale, no id is lost.
    log = logging.getLogger("gpusearch")
    log.setLevel(logging.INFO)
    log.addHandler(handler := NoticeHandler())
    try:
        with stoppable():
            status = app(arguments, prog_name="gpusearch", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except Stopped as stopped:
        return stopped.status
    except typer.TyperException as error:
        notice(f"Error: {error.format_message().rstrip('.')}. See --help.")
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except RejectedError as error:
        print_rejections("Error:", error.rejections)
    except GpusearchError as error:
        for line in str(error).splitlines():
            notice(f"Error: {line}")
    except MemoryError:
        notice("Error: out of memory; free some, or ask for less at a time")
    except OSError as error:
        notice(
            f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
        )
    finally:
        log.removeHandler(handler)
    return 1
