"""Generalisation on the leaderboard: what choosing without the target costs."""

from dmharness import hookimpl
from dmharness.records import Column
from dmharness.reporting import Row, TaskReport, advantage, listed, with_margin

MOST_NAMED_SOURCES = 4


class GeneralisationReport(TaskReport):
    task = "generalisation"

    def ranking_rule(self) -> str:
        if not self.table.record.test_rows:
            return super().ranking_rule()
        *sources, target = self.table.record.test_rows
        named = listed(sources) if len(sources) <= MOST_NAMED_SOURCES else f"{len(sources)} sources"
        return f"{super().ranking_rule()}, generalising from {named} to the unseen {target}"

    def least_error(self, row: Row, column: Column) -> float:
        """The plain columns are the target's."""
        return row.mean(f"{column.name.removeprefix('target_')}_least_error").value

    def gain_title(self, baseline: Row) -> str:
        return "the score on the sources"

    def caveat(self, row: Row) -> str:
        caveat = "The choice rests on the sources alone, which cannot show what helps elsewhere."
        column, oracle = self.table.record.columns[0], self.table.finished(row.method, "oracle")
        if oracle is None or not oracle.mean(column.name).count:
            return caveat
        if oracle.values(column.name).equals(row.values(column.name)):
            return f"{caveat} Tuned on the target's labels, {row.method} would do the same."
        gain = with_margin(advantage(oracle, row, column), "+")
        return f"{caveat} Tuned on the target's labels, {row.method} would gain {gain}."


@hookimpl
def dmharness_task_reports() -> list[type[TaskReport]]:
    return [GeneralisationReport]
