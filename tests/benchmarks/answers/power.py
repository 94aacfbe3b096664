"""Says for each table of a leaderboard whether its best row is significantly above its median one.

python power.py LEADERBOARD
"""

import sys
from pathlib import Path

from tabulate import tabulate

from dmharness.reporting import results, sections
from dmharness.reporting.pooling import pooled
from dmharness.reporting.recommendation import validation_gain
from dmharness.reporting.standings import advantage


def best_and_median(order):
    """Of two middle rows, the worse is the median, so that a table of two has a comparison."""
    rows = list(order)
    return rows[0], rows[len(rows) // 2]


def line(standings):
    best, median = best_and_median(standings.order)
    gain = advantage(best, median, standings.deciding_column(best, median))
    chosen = best_and_median(standings.validation_order)
    return {
        "table": standings.table.record.name,
        "best": best.label,
        "median": median.label,
        "gain": gain.value,
        "p": gain.p_value,
        "after Holm": best in standings.better_than[median],
        "p on validation": validation_gain(standings.report, *chosen).p_value,
    }


if __name__ == "__main__":
    board = sections.at_hand().board(results.load(Path(sys.argv[1]))[1])
    tables = [each for each in board if not each.table.record.part]
    tables += [each.mean for each in pooled(board)]
    print(tabulate([line(each) for each in tables if each.order], "keys", floatfmt=".4f"))
