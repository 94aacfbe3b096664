"""What the commands share."""

from pathlib import Path
from typing import Annotated

import typer

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
Added = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.py", help="A file of your own methods, tasks, datasets, encoders or reports."
    ),
]


def exit_on(problems: list[str]) -> None:
    if problems:
        typer.echo("\n".join(problems), err=True)
        raise typer.Exit(FAILED)
