"""Speed is reported as ratios from interleaved runs, because times on a shared machine drift."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from statistics import geometric_mean, median

import pytest
import torch
from threadpoolctl import threadpool_limits

from .contest import NEVER_STOP, TABLES, Contest

LINES = pytest.StashKey[dict]()
FEWEST_ROUNDS = 3
SECONDS_PER_CASE = 0.3


def pytest_addoption(parser):
    parser.addoption(
        "--default-steps",
        action="store_true",
        help="train for each task's default steps in the training, spec and worker benchmarks",
    )
    parser.addoption(
        "--draws", type=int, default=16, help="samples of real data in the benchmarks of answers"
    )


@dataclass
class Line:
    """A case in the closing summary."""

    ratio: float | None = None
    seconds: tuple[float, float] | None = None  # ours, theirs
    notes: list[str] = field(default_factory=list)

    def __str__(self):
        parts = [] if self.ratio is None else [f"{self.ratio:6.1f}x"]
        if self.seconds:
            parts.append("{} against {}".format(*map(duration, self.seconds)))
        return "   ".join(parts + self.notes)


def duration(seconds):
    return f"{seconds:7.2f} s " if seconds >= 1 else f"{1000 * seconds:7.2f} ms"


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(threads)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@pytest.fixture
def line_of(request):
    """The line of a case in a table of the summary, for notes."""
    tables = request.config.stash.setdefault(LINES, defaultdict(lambda: defaultdict(Line)))
    return lambda table, case: tables[table][case]


@pytest.fixture
def compare(benchmark, line_of, capsys):
    """Times `ours` and `baseline` in turn, and files the median ratio under `table`.

    Each side's time is divided by its number of `models`. Work that is too long to repeat for a
    warm-up states its `rounds`, and warms up by itself. Returns the line of the summary.
    """

    def run(table, case, ours, baseline, *, models=(1, 1), rounds=None, note=None):
        if rounds is None:
            ours()
            rounds = max(FEWEST_ROUNDS, int(SECONDS_PER_CASE / seconds(baseline)))
        our_times, their_times = [], []
        benchmark.pedantic(
            lambda: our_times.append(seconds(ours) / models[0]),
            setup=lambda: their_times.append(seconds(baseline) / models[1]),
            rounds=rounds,
        )
        line = line_of(table, case)
        line.ratio = median(t / own for own, t in zip(our_times, their_times, strict=True))
        line.seconds = median(our_times), median(their_times)
        line.notes += [note] if note else []
        benchmark.extra_info.update(speedup=line.ratio, seconds=line.seconds, notes=line.notes)
        with capsys.disabled():  # A session that is cut short then keeps what it has measured.
            print(f"\n{table}: {case} {line}")
        return line

    return run


@pytest.fixture
def _denormals_flushed():
    """As in our workers. The baseline gets the same, so that denormals make up none of a ratio."""
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def problem_of(cell_of, dataset):
    @cache
    def problem_of(name, seed):
        table = cell_of("erm", TABLES[name]).table
        fraction = table.train.values.validation_fraction
        return table.default_task().prepare(dataset(table.dataset.name), seed, fraction)

    return problem_of


@pytest.fixture
def contest_of(cell_of, problem_of, _denormals_flushed):
    def contest_of(table, method, seeds, device="cpu"):
        cell = cell_of(method, TABLES[table], train=NEVER_STOP)
        return Contest(cell, {s: problem_of(table, s) for s in range(seeds)}, torch.device(device))

    return contest_of


def pytest_terminal_summary(terminalreporter, config):
    for table, lines in config.stash.get(LINES, {}).items():
        terminalreporter.section(table)
        ratios = [line.ratio for line in lines.values() if line.ratio is not None]
        if len(ratios) > 1:
            lines["geometric mean"] = Line(geometric_mean(ratios))
            lines["least"] = Line(min(ratios))
        for case, line in lines.items():
            terminalreporter.line(f"{case:<32}{line}")
