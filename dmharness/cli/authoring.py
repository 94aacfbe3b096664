"""The commands for authors of plugins."""

import typer

from dmharness.cli.common import Added

app = typer.Typer()


@app.command("list")
def list_plugins(add: Added = None) -> None:
    """Show the methods, tasks, datasets and encoders, and the package that each comes from."""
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
        for catalogue in registry.catalogues
        for name, entry in catalogue.items()
    ]
    typer.echo(tabulate(rows, ["kind", "name", "package", "summary"], disable_numparse=True))
    for problem in (*registry.broken, *registry.conflicts):
        typer.echo(f"warning: {problem}", err=True)
