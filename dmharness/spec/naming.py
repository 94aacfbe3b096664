"""Table names: as short as tells the tables apart, and safe as file names."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from dmharness.contracts.options import Tunable
from dmharness.spec.cells import Table
from dmharness.spec.sections import effective_settings

MAX_LENGTH = 120


def table_identity(table: Table) -> str:
    """Equal for two tables only if they would train the same models."""
    return json.dumps(_settings(table), sort_keys=True)


def table_names(tables: Sequence[Table]) -> list[str]:
    """A name for each of these distinct tables. They differ even where file names ignore case."""
    stems = [
        _safe("-".join(filter(None, (table.task.name, table.dataset.name, table.site))))
        for table in tables
    ]
    settings = [_settings(table) for table in tables]
    values_seen: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for stem, own in zip(stems, settings, strict=True):
        for key, value in own.items():
            values_seen[stem, key].add(repr(value))

    names = [
        stem
        + "".join(
            f"-{key}={_text(value)}"
            for key, value in own.items()
            if len(values_seen[stem, key]) > 1 and value not in (None, {})
        )
        for stem, own in zip(stems, settings, strict=True)
    ]
    uses = Counter(name.casefold() for name in names)
    return [
        name if uses[name.casefold()] == 1 and len(name) <= MAX_LENGTH else _digested(name, table)
        for name, table in zip(names, tables, strict=True)
    ]


def _settings(table: Table) -> dict[str, Any]:
    sections = {"": table.options, "model.": Tunable(table.model), "train.": table.train}
    return {"task": table.task.name, "dataset": table.dataset.name} | {
        prefix + key: value
        for prefix, section in sections.items()
        for key, value in effective_settings(section).items()
    }


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return "+".join(f"{_text(key)}_{_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "+".join(map(_text, value)) or "none"
    return _safe(value if isinstance(value, str) else json.dumps(value))


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._+-]|\.$", "_", text)


def _digested(name: str, table: Table) -> str:
    digest = hashlib.sha256(table_identity(table).encode()).hexdigest()[:8]
    return f"{name[: MAX_LENGTH - len(digest) - 1]}-{digest}"
