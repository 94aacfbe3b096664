"""Rows that were given a slack `delta` in place of a weight, and whether they kept within it."""

from dmharness.reporting.results import Row
from dmharness.reporting.wording import counted

MARK = "‡"
MEANING = (
    "Slack: the divergence that may remain above chance, which the method was given in place of "
    "a weight. It is met if the excess on validation is at most the slack plus two standard errors"
)


def size(row: Row) -> str:
    """Empty for a row that has a weight."""
    delta = row.mean("delta")
    return f"{delta.value:.3g}" if delta.count else ""


def missed(row: Row) -> int:
    """In how many seeds. One is enough to mark the row: any of them could be the model in use."""
    return int((row.values("delta_met") == 0).sum())


def cell(row: Row) -> str:
    if not size(row):
        return "none"
    return f"{size(row)}, not met{MARK}" if missed(row) else f"{size(row)}, met"


def explanation(row: Row) -> str:
    """Empty unless a slack was missed."""
    if not missed(row):
        return ""
    seeds = row.values("delta_met") == 0
    excess, weight = (row.values(column)[seeds].mean() for column in ("excess", "weight"))
    return (
        f"The slack of {size(row)} for {row.label} was not met in {missed(row)} of "
        f"{counted(len(row.runs), 'seed')}: on validation the divergence stayed {excess:.3g} above "
        f"chance, at a final weight of {weight:.3g}."
    )
