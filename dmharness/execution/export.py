"""The `models/` folder of a run: for each table, the model that its leaderboard recommends."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dmharness.data.names import quoted
from dmharness.deployment import stored
from dmharness.deployment.stored import DESCRIPTION_FILE, TENSORS_FILE, Stored
from dmharness.disk import set_aside, write_atomically
from dmharness.errors import UserError
from dmharness.execution.output import MODELS_FOLDER, archive, is_generated_model
from dmharness.records import CellRecord
from dmharness.reporting import results, sections
from dmharness.reporting.results import Row
from dmharness.reporting.standings import Standings

Fetch = Callable[[str], bytes | None]
"""Returns a packed model by its cell's name, or None if it is not stored."""


def write_models(folder: Path, fetch: Fetch) -> list[str]:
    """Make `models/` agree with the results in `folder`. Returns lines for the user.

    A model that is replaced or removed is first kept in `earlier/`.
    """
    board = sections.at_hand().board(results.load(folder)[1])
    models = folder / MODELS_FOLDER
    try:
        # Removal comes first: where case is ignored, an old name can be a new table's too.
        names = {standings.table.record.name for standings in board}
        for path in sorted(models.glob("*/")):
            if path.name not in names:
                _remove(path)
        lines = [_update(models / each.table.record.name, each, fetch) for each in board]
    except OSError as error:
        raise UserError(f"Cannot save a model as {error.filename}: {error.strerror}.") from None
    return [line for each in lines for line in each]


def _update(path: Path, standings: Standings, fetch: Fetch) -> list[str]:
    row = standings.recommended
    if row is None:
        _remove(path)
        return []
    provenance = _provenance(standings, row)
    lines = []
    if packed := fetch(f"{path.name}/{row.method}"):
        model = Stored.unpack(packed)
        if refusal := model.description.get("refusal"):
            _remove(path)
            return [f"No model is saved for {path.name}: {refusal}."]
        lines = _save(path, model, provenance)
        if grouping := model.description["grouping"]:
            columns = " and ".join(map(quoted, grouping["columns"]))
            lines.append(f"{row.method} needs {columns} to predict.")
    elif not _holds(path, provenance):
        if earlier := _saved_by_format_1(path, standings):
            return [
                f"Model ({earlier.method}, as an earlier version chose it): {path}",
                f"To save {row.method} instead, run that cell again.",
            ]
        _remove(path)
        return [
            f"No model is saved for {path.name}: the weights of {row.method} are not stored. "
            "Run that cell again to get them."
        ]
    miss = ", the nearest miss" if provenance["requirement_met"] is False else ""
    return [*lines, f"Model ({row.method}{miss}): {path}"]


def _provenance(standings: Standings, row: Row) -> dict[str, Any]:
    manifest, record = standings.table.manifest, standings.table.record
    cell = next(c for c in record.cells if (c.method, c.role) == (row.method, row.role))
    reported = {name: value for name, value in cell.saved.items() if not isinstance(value, str)}
    seeds = list(range(int(reported.pop("members", 1))))
    dataset = manifest.datasets.get(record.dataset)
    method_options = cell.options | _tuned(cell, "method")
    if method_options.get("delta") is not None and row.mean("weight").count:
        # It is the multiplier that the slack ended with.
        method_options["weight"] = float(row.values("weight").iloc[seeds].mean())
    return {
        "table": record.name,
        "task": record.task,
        "task_options": record.options | _tuned(cell, "task"),
        "dataset": record.dataset,
        "data_fingerprint": dataset.fingerprint if dataset else None,
        "backbone": record.backbone and record.backbone.model_dump(),
        "method": row.method,
        "method_options": method_options,
        "hyperparameters": cell.hyperparameters,
        "seed": seeds[0],
        "seeds": seeds,
        "caveats": cell.caveats,
        "requirement_met": standings.requirement_met,
        "metrics": reported,
        "packages": manifest.packages,
    }


def _tuned(cell: CellRecord, section: str) -> dict[str, float]:
    """Return the values that tuning chose. The manifest's options hold the defaults."""
    prefix, tuned = f"{section}.", cell.hyperparameters.items()
    return {name.removeprefix(prefix): value for name, value in tuned if name.startswith(prefix)}


def _holds(path: Path, provenance: dict[str, Any]) -> bool:
    """Say whether the folder already has this model, from the run that trained it."""
    try:
        found = stored.read(path)[1]
    except UserError:
        return False
    keys = ["table", "method", "hyperparameters", "data_fingerprint", "backbone"]
    # Results of format 1 say nothing more about their model.
    keys += ["seeds", "metrics", "requirement_met"] if provenance["metrics"] else []
    return all(found.get(key) == provenance[key] for key in keys)


def _saved_by_format_1(path: Path, standings: Standings) -> Row | None:
    """Return the row of format 1 whose model the folder has. Other rules recommended it then."""
    for row in standings.table.contestants:
        provenance = _provenance(standings, row)
        if not provenance["metrics"] and _holds(path, provenance):
            return row if stored.read_document(path)["format"] < stored.FORMAT_VERSION else None
    return None


def _keep_unless_same(path: Path, new: Stored | None) -> None:
    """Keep the generated model at `path`, unless `new` differs from it in provenance at most."""
    description, tensors = path / DESCRIPTION_FILE, path / TENSORS_FILE
    # Each file is compared, because a kill can leave a new description beside the old weights.
    endangered = []
    if new is None or stored.read_document(path).get("sha256") != new.checksum:
        endangered.append(description)
    if tensors.is_file() and (new is None or tensors.read_bytes() != new.tensors):
        endangered.append(tensors)
    if endangered:
        reason = f"The saved model of {path.name} is {'replaced' if new else 'removed'}"
        archive(path.parents[1], reason, endangered)


def _remove(path: Path) -> None:
    if is_generated_model(path):
        _keep_unless_same(path, None)
        (path / TENSORS_FILE).unlink(missing_ok=True)
        (path / DESCRIPTION_FILE).unlink()
        with suppress(OSError):  # it holds files of the user's
            path.rmdir()


def _save(path: Path, model: Stored, provenance: dict[str, Any]) -> list[str]:
    path.mkdir(parents=True, exist_ok=True)
    if not (ignore := path.parent / ".gitignore").exists():
        ignore.write_text("*\n")
    # The description goes first, because it marks both files as generated. A reader that comes
    # between the two replacements is stopped by the checksum.
    contents = {DESCRIPTION_FILE: model.document(provenance).encode(), TENSORS_FILE: model.tensors}
    lines = []
    if is_generated_model(path):
        _keep_unless_same(path, model)
    else:
        lines = [set_aside(path / name) for name in contents if (path / name).exists()]
    for name, content in contents.items():
        write_atomically(path / name, content)
    return lines
