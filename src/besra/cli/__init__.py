"""The `besra` command. Each subcommand is a function, whose docstring is its help text."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, Parameter

from besra import Error, __version__
from besra.cli.benchmark import benchmark_model
from besra.cli.compile import compile_model
from besra.cli.detect import detect_objects
from besra.cli.evaluate import evaluate_model
from besra.cli.export import export_model
from besra.cli.inspect import list_models, show_info
from besra.cli.profile import profile_model
from besra.cli.quantize import quantize_model
from besra.cli.train import train_hog
from besra.support.console import print_error
from besra.support.signals import unwind_on_termination

app = App(
    name="besra",
    help="Detect objects in images, with a detector compiled for this machine.",
    version=__version__,
    default_parameter=Parameter(negative=()),
)
app.command(detect_objects, name="detect")
app.command(list_models, name="models")
app.command(show_info, name="info")
app.command(profile_model, name="profile")
app.command(benchmark_model, name="benchmark")
app.command(export_model, name="export")
app.command(quantize_model, name="quantize")
app.command(train_hog, name="train-hog")
app.command(compile_model, name="compile")
app.command(evaluate_model, name="eval")


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_error(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # running as a program, so process-wide settings may change
        gc.freeze()  # scanning the imported modules, mainly at exit, takes a tenth of a warm run
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a label or file name
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with unwind_on_termination(), warnings.catch_warnings():  # the latter restores showwarning
            warnings.showwarning = _print_warning
            app(arguments)
    except BrokenPipeError:  # the reader has closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError) as error:
        print_error(error)
        sys.exit(1)
