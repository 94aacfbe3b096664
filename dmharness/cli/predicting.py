"""`predict`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from dmharness.cli.common import Added
from dmharness.errors import UserError

app = typer.Typer()


@app.command()
def predict(
    model_dir: Annotated[Path, typer.Argument(help="A folder under a run's models/.")],
    data: Annotated[Path, typer.Argument(help="A table, an .npz file or a folder of images.")],
    add: Added = None,
) -> None:
    """Write a saved model's predictions to standard output, as CSV."""
    from dmharness.deployment.model import load
    from dmharness.deployment.writing import csv_chunks

    output = sys.stdout.buffer
    # Whatever an added file prints must stay out of the CSV.
    with redirect_stdout(sys.stderr):
        for chunk in csv_chunks(load(model_dir, add or ()), data):
            try:
                output.write(chunk)
                output.flush()
            except OSError as error:
                # Python would otherwise fail again, on flushing the rest as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
                if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has enough
                    return
                raise UserError(f"Cannot write the predictions: {error.strerror}.") from None
