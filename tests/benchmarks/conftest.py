"""Speed is reported as ratios from interleaved runs, because times on a shared machine drift."""

import time
from collections import defaultdict
from statistics import geometric_mean, median

import pytest
import torch

RATIOS = pytest.StashKey[dict]()
FEWEST_ROUNDS = 3
SECONDS_PER_CASE = 0.3


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@pytest.fixture
def compare(benchmark, request):
    """Times `ours` and `baseline` in turn, and files the median ratio under `table`."""

    def run(table, case, ours, baseline):
        ours()
        rounds = max(FEWEST_ROUNDS, int(SECONDS_PER_CASE / seconds(baseline)))
        our_times, their_times = [], []
        benchmark.pedantic(
            lambda: our_times.append(seconds(ours)),
            setup=lambda: their_times.append(seconds(baseline)),
            rounds=rounds,
        )
        ratio = median(theirs / own for own, theirs in zip(our_times, their_times, strict=True))
        benchmark.extra_info["speedup"] = ratio
        tables = request.config.stash.setdefault(RATIOS, defaultdict(dict))
        tables[table][case] = ratio

    return run


def pytest_terminal_summary(terminalreporter, config):
    for table, ratios in config.stash.get(RATIOS, {}).items():
        terminalreporter.section(table)
        summary = {"geometric mean": geometric_mean(ratios.values()), "least": min(ratios.values())}
        for case, ratio in (ratios | summary).items():
            terminalreporter.line(f"{case:<40}{ratio:6.1f}x")
