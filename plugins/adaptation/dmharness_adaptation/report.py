"""Adaptation on the leaderboard: what choosing without target labels costs."""

from dmharness import hookimpl
from dmharness.records import Column
from dmharness.reporting.contract import TaskReport, proportion_error
from dmharness.reporting.results import Row
from dmharness.reporting.standings import advantage
from dmharness.reporting.wording import number, with_margin


class AdaptationReport(TaskReport):
    task = "adaptation"

    def sampling_error(self, row: Row, column: Column) -> float:
        domains = ("source_accuracy", "target_accuracy")
        sizes = dict(zip(domains, self.table.record.test_rows.values(), strict=False))
        return proportion_error(row, column.name, sizes.get(column.name, 0))

    def caveat(self, row: Row) -> str:
        caveat = "The choice used no target labels"
        oracle = self.table.finished(row.method, "oracle")
        if oracle is None or not oracle.mean("target_accuracy").count:
            return f"{caveat}."
        if oracle.values("target_accuracy").equals(row.values("target_accuracy")):
            return f"{caveat}; tuned on them, {row.label} would do the same."
        gain = advantage(oracle, row, self.table.column("target_accuracy"))
        return (
            f"{caveat}; tuned on them, {row.label} would reach "
            f"{number(oracle.mean('target_accuracy').value)} ({with_margin(gain, '+')})."
        )


@hookimpl
def dmharness_task_reports() -> list[type[TaskReport]]:
    return [AdaptationReport]
