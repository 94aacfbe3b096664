"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from dmharness import __version__
from dmharness.errors import UserError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help="Benchmark distribution-matching methods on fairness, calibration and domain adaptation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Added = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE.py", help="A file of your own methods, tasks or datasets."),
]


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version")] = False) -> None:
    if version:
        typer.echo(__version__)
        raise typer.Exit


@app.command()
def run(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML spec.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: leaderboard/<spec name>.")
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Default: $DMHARNESS_DATA, then the user's cache folder."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Workers. Default: one for each core or GPU.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda")] = "auto",
    add: Added = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Train only this task, dataset, method or table/method."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the cells, estimate the time, and stop.")
    ] = False,
) -> None:
    """Tune, train and evaluate every cell of a spec, and write its leaderboard."""
    from rich.console import Console

    from dmharness.execution.runner import Run

    job = Run(spec, add or [], only or [], Console(stderr=True))
    if dry_run:
        for line in job.preview(data_dir, jobs, device):
            typer.echo(line)
        return
    try:
        finished = job.execute(out, data_dir, jobs, device)
    except KeyboardInterrupt:
        typer.echo(
            "Stopped. Finished runs are saved: the same command goes on from here.", err=True
        )
        raise typer.Exit(INTERRUPTED) from None
    _print_leaderboard(finished.answer, finished.folder)
    _exit_on(finished.failures)


@app.command()
def leaderboard(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a run.")],
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Write nothing; fail if a page is stale or a cell unfinished."
        ),
    ] = False,
) -> None:
    """Render the leaderboard from stored results, without training."""
    from dmharness.reporting import leaderboard as pages

    if check:
        _exit_on(pages.check(folder))
        typer.echo(f"{folder} is complete and up to date.")
    else:
        _print_leaderboard(pages.write(folder), folder)


@app.command("list")
def list_plugins(add: Added = None) -> None:
    """Show the methods, tasks and datasets, and the package that each comes from."""
    from tabulate import tabulate

    from dmharness.registry import Registry

    registry = Registry.discover()
    for path in add or []:
        registry.add(path)
    rows = [
        [
            catalogue.kind,
            name,
            f"{entry.package} {entry.version}",
            (entry.plugin.__doc__ or "").strip().partition("\n")[0],
        ]
        for catalogue in (registry.methods, registry.tasks, registry.datasets)
        for name, entry in catalogue.items()
    ]
    typer.echo(tabulate(rows, ["kind", "name", "package", "summary"], disable_numparse=True))
    for problem in (*registry.broken, *registry.conflicts):
        typer.echo(f"warning: {problem}", err=True)


def _print_leaderboard(answer: list[str], folder: Path) -> None:
    typer.echo("\n".join([*answer, f"Leaderboard: {folder / 'README.md'}"]))


def _exit_on(problems: list[str]) -> None:
    if problems:
        typer.echo("\n".join(problems), err=True)
        raise typer.Exit(FAILED)


def main() -> None:
    try:
        app()
    except UserError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(BAD_INPUT)
