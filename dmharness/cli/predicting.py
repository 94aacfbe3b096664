"""`predict`."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, BinaryIO

import typer

from dmharness.cli.common import Added
from dmharness.errors import DataError, UserError

app = typer.Typer()


@app.command()
def predict(
    model_dir: Annotated[Path, typer.Argument(help="A folder under a run's models/.")],
    data: Annotated[
        Path,
        typer.Argument(
            help="A table, an .npz file, a folder of images, or - for CSV on standard input."
        ),
    ],
    add: Added = None,
    key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'KEY: VALUE'", help="What DATA leaves open, as in 'encoding: cp1252'."
        ),
    ] = None,
    backbone: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder of the model's backbone, if it has moved."),
    ] = None,
) -> None:
    """Write a saved model's predictions to standard output, as CSV."""
    from dmharness.deployment.model import csv_chunks, load

    output = sys.stdout.buffer
    # Whatever an added file prints must stay out of the CSV.
    with redirect_stdout(sys.stderr):
        model = load(model_dir, add or (), _keys(key or []), backbone)
        with _as_file(data) as path:
            try:
                _write(csv_chunks(model, path, print), output)
            except DataError as error:
                if "`" not in str(error):
                    raise
                raise DataError(
                    f"{error}\nGive any key but `kinds` as --key 'KEY: VALUE'."
                ) from None


def _write(chunks: Iterator[bytes], output: BinaryIO) -> None:
    for chunk in chunks:
        try:
            output.write(chunk)
            output.flush()
        except OSError as error:
            # Python would otherwise fail again, on flushing the rest as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
            if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has enough
                return
            raise UserError(f"Cannot write the predictions: {error.strerror}.") from None


def _keys(lines: list[str]) -> dict[str, Any]:
    if not lines:
        return {}
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    with suppress(YAMLError, ValueError):
        if isinstance(keys := YAML(typ="safe", pure=True).load("\n".join(lines)), dict):
            return keys
    raise UserError("Write each --key once and as in a spec, such as --key 'decimal: \",\"'.")


@contextmanager
def _as_file(data: Path) -> Iterator[Path]:
    """A table is read more than once, which a pipe does not allow."""
    standard_input = str(data) in ("-", "/dev/stdin")
    if not standard_input and not (os.path.exists(data) and data.is_fifo()):
        yield data
        return
    with TemporaryDirectory() as folder:
        path = Path(folder, "standard input" if standard_input else data.name)
        try:
            with (
                path.open("wb") as copy,
                sys.stdin.buffer if standard_input else data.open("rb") as pipe,
            ):
                shutil.copyfileobj(pipe, copy)
        except OSError as error:
            raise UserError(f"Cannot keep a copy of {path.name}: {error.strerror}.") from None
        yield path
