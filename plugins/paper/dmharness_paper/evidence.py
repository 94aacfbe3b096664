"""Which of our tables stands for each of the paper's experiments."""

from collections.abc import Sequence

from dmharness.reporting.standings import Standings

from .published import EXPERIMENTS, Experiment

Evidence = dict[Experiment, Standings]


def gather(board: Sequence[Standings]) -> Evidence:
    """Empty unless one experiment was run as the paper has it. The others may use other data."""
    evidence = {}
    for experiment in EXPERIMENTS:
        candidates = [
            standings
            for standings in board
            if (standings.table.record.task, standings.table.record.site)
            == (experiment.task, experiment.site)
            and any(standings.table.finished(method) for method in experiment.methods)
        ]
        faithful = [each for each in candidates if not departure(experiment, each)]
        if candidates:
            evidence[experiment] = (faithful or candidates)[0]
    return {} if all(departure(*pair) for pair in evidence.items()) else evidence


def departure(experiment: Experiment, standings: Standings) -> str:
    """How the table's data differs from the paper's, if it does."""
    record = standings.table.record
    if record.dataset != experiment.dataset:
        return f"{record.task} ran on {record.dataset}, where the paper has {experiment.dataset}"
    sensitive = record.options.get("sensitive", experiment.sensitive)
    if sensitive not in (experiment.sensitive, [experiment.sensitive]):
        return f"{record.task} protects {sensitive}, where the paper has {experiment.sensitive}"
    return ""
