"""`run` and `leaderboard`."""

from pathlib import Path
from typing import Annotated

import typer

from dmharness.cli.common import INTERRUPTED, Added, exit_on

app = typer.Typer()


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
    print_leaderboard(finished.answer, finished.folder)
    exit_on(finished.failures)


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
        exit_on(pages.check(folder))
        typer.echo(f"{folder} is complete and up to date.")
    else:
        print_leaderboard(pages.write(folder), folder)


def print_leaderboard(answer: list[str], folder: Path) -> None:
    typer.echo("\n".join([*answer, f"Leaderboard: {folder / 'README.md'}"]))
