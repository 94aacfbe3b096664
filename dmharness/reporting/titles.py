"""What a table is called on a page: its task and data, and what sets it apart from its like."""

import json
from typing import Any

from dmharness.records import Manifest, TableRecord


def title(manifest: Manifest, record: TableRecord) -> str:
    return f"{record.task} on {short_title(manifest, record)}"


def short_title(manifest: Manifest, record: TableRecord) -> str:
    """Without the task."""
    siblings = [t for t in manifest.tables if (t.task, t.dataset) == (record.task, record.dataset)]
    details = _details(record, siblings)
    if sum(_details(other, siblings) == details for other in siblings) > 1:
        details = [record.name]  # They differ in something that no record holds, such as a range.
    return record.dataset + (f" ({', '.join(details)})" if details else "")


def options(record: TableRecord) -> list[str]:
    """The task's options that every row shares."""
    return [f"{key}: {text}" for key, text in _settings(record, "task").items() if text != "none"]


def _details(record: TableRecord, siblings: list[TableRecord]) -> list[str]:
    details = [record.site] if record.site else []
    told_apart: list[tuple[str | None, ...]] = [()] * len(siblings)
    for section in ("task", "model", "train"):
        theirs = [_settings(other, section) for other in siblings]
        for key, text in _settings(record, section).items():
            values = [settings.get(key) for settings in theirs]
            further = [(*known, value) for known, value in zip(told_apart, values, strict=True)]
            if key != "site" and len(set(further)) > len(set(told_apart)):
                told_apart = further
                # What most of them share goes without saying.
                details += [f"{key}: {text}"] if 2 * values.count(text) <= len(values) else []
    return details


def _settings(record: TableRecord, section: str) -> dict[str, str]:
    stated = {"task": record.options, "model": record.model, "train": record.train}[section]
    # A tuned option is stored with its default, which no row need have used.
    tuned = {name for cell in record.cells for name in cell.search}
    return {key: _text(value) for key, value in stated.items() if f"{section}.{key}" not in tuned}


def _text(value: Any) -> str:
    if value in (None, [], {}):
        return "none"
    if isinstance(value, list):
        return " + ".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
