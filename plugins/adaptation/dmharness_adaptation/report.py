"""Adaptation on the leaderboard: what choosing without target labels costs."""

from collections.abc import Iterator
from typing import ClassVar

from dmharness import hookimpl
from dmharness.records import Column
from dmharness.reporting import (
    Row,
    TaskReport,
    advantage,
    listed,
    number,
    proportion_error,
    with_margin,
)

REWARD_CONFIDENCE = ("entropy", "information", "density")
"""These scorers change if the logits are merely scaled, which changes no prediction."""


class AdaptationReport(TaskReport):
    task = "adaptation"
    undefined: ClassVar = {"target_accuracy": "the target has no labels"}

    def ranking_rule(self) -> str:
        names = list(self.table.record.test_rows)
        pair = f", adapting from {listed(names[:-1])} to {names[-1]}" if names else ""
        if self._is_transductive:
            pair += ", whose rows are both scored and trained on without labels"
        return super().ranking_rule() + pair

    @property
    def _is_transductive(self) -> bool:
        return self.table.record.options.get("evaluate_on") == "all"

    def sampling_error(self, row: Row, column: Column) -> float:
        record = self.table.record
        *sources, target = record.test_rows.values() or [0]
        sizes = {
            "source_accuracy": sum(sources),
            "target_accuracy": int(record.facts.get("labelled_target_rows", target)),
        }
        return proportion_error(row, column.name, sizes.get(column.name, 0))

    def least_error(self, row: Row, column: Column) -> float:
        """The plain columns are the target's."""
        return row.mean(f"{column.name.removeprefix('target_')}_least_error").value

    def caveat(self, row: Row) -> str:
        caveats = self._lack_of_labels(), self._overlap(row), self._against_oracle(row)
        return " ".join(filter(None, (*caveats, *self._of_options())))

    def _overlap(self, row: Row) -> str:
        if not row.mean("neighbour_trust").value < 0.5:
            return ""
        return (
            "The classes overlap, so a model that favours one class on the target may be right or "
            "biased, and a gain can be overlooked. If you know that each class is as common there "
            "as in the source, use `scorer: information`."
        )

    def _of_options(self) -> Iterator[str]:
        options = self.table.record.options
        if self._is_transductive:
            yield (
                "The target rows that were scored were also trained on, without their labels, so "
                "new rows may score lower."
            )
        if options.get("centre_domains"):
            yield "The saved model subtracts the target's mean, so give it only target rows."
        has_rivals = any(row.role == "rival" or "+" in row.method for row in self.table.rows)
        if has_rivals and options.get("scorer") in REWARD_CONFIDENCE:
            yield (
                f"The scorer `{options['scorer']}` reads the model's confidence, which a loss such "
                "as mcc raises whether or not it is right. The default scorer does not."
            )

    def _lack_of_labels(self) -> str:
        known = self.table.record.facts.get("labelled_target_rows")
        *_, rows = self.table.record.test_rows.values() or [0]
        if known is None or known == rows:
            return ""
        if known:
            return f"Target accuracy counts only the {known:,.0f} labelled test rows of {rows:,}."
        return (
            "The target has no labels, so its accuracy cannot be known, and a better label-free "
            "score does not prove a better accuracy. Label a sample of the target to check."
        )

    def _against_oracle(self, row: Row) -> str:
        if not row.mean("target_accuracy").count:
            return ""
        caveat, column = "The choice used no target labels", self.table.record.columns[0]
        oracle = self.table.finished(row.method, "oracle")
        if oracle is None or not oracle.mean(column.name).count:
            return f"{caveat}."
        if oracle.values(column.name).equals(row.values(column.name)):
            return f"{caveat}; tuned on them, {row.method} would do the same."
        gain = advantage(oracle, row, column)
        return (
            f"{caveat}; tuned on them, {row.method}'s runs would average "
            f"{number(oracle.mean(column.name).value)} (a gain of {with_margin(gain, '+')})."
        )


@hookimpl
def dmharness_task_reports() -> list[type[TaskReport]]:
    return [AdaptationReport]
