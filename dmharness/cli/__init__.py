"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import sys
from typing import Annotated

import typer

from dmharness import __version__
from dmharness.cli import authoring, predicting, running
from dmharness.cli.common import BAD_INPUT
from dmharness.errors import UserError

app = typer.Typer(
    help="Benchmark distribution-matching methods on fairness, calibration and domain adaptation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for commands in (running, predicting, authoring):
    app.add_typer(commands.app)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version")] = False) -> None:
    if version:
        typer.echo(__version__)
        raise typer.Exit


def main() -> None:
    try:
        app()
    except UserError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(BAD_INPUT)
