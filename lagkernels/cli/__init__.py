"""The `lagkernels` command. A subcommand imports torch only when it runs, so that help is fast."""

import logging
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import typer

from lagkernels.cli.backtest import run_backtest_command
from lagkernels.cli.demo import demo
from lagkernels.cli.evaluate import run_evaluate_command
from lagkernels.cli.explain import run_explain_command
from lagkernels.cli.forecast import run_forecast_command
from lagkernels.cli.info import info
from lagkernels.cli.reproduce import reproduce
from lagkernels.cli.stdout import buffer_stdout

app = typer.Typer(
    help="Fused lag kernels for PyTorch, and the forecasting models built on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("forecast")(run_forecast_command)
app.command("backtest")(run_backtest_command)
app.command("evaluate")(run_evaluate_command)
app.command("explain")(run_explain_command)
app.command("reproduce")(reproduce)
app.command("demo")(demo)
app.command("info")(info)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command.

    Args:
        arguments: The command line without the program name. None is `sys.argv[1:]`.

    Raises:
        SystemExit: Always: 0 on success, 1 after an error, 2 after wrong usage, 130 after Ctrl-C.
    """
    log_handler = logging.StreamHandler()
    log_handler.setFormatter(logging.Formatter("note: %(message)s"))
    logger = logging.getLogger("lagkernels")
    logger.addHandler(log_handler)
    try:
        with warnings.catch_warnings(), buffer_stdout():
            warnings.showwarning = lambda message, *_: logger.warning("%s", message)
            app(arguments, prog_name="lagkernels")
    except SystemExit as exit_request:
        if (
            exit_request.code == 130
        ):  # Typer converts KeyboardInterrupt to this, and prints nothing.
            typer.echo("interrupted", err=True)
        raise
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        sys.exit(1)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError:
        _exit_with_error("out of memory; use a smaller batch, model or file")
    except (ValueError, ArithmeticError, RuntimeError) as error:
        _exit_with_error(error)
    finally:
        logger.removeHandler(log_handler)


def _exit_with_error(message: object) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    sys.exit(1)
