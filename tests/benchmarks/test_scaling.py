"""Time and peak memory as the data grows. The floor is the peak of that work on tiny data."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

ROWS = 30_000
STEPS = 300
POINTS = 20_000


def footprint(work, warm_up, **arguments):
    script = Path(__file__).with_name("footprint.py")
    line = [sys.executable, script, json.dumps([work, warm_up, arguments])]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def memory(figures):
    return f"peak {figures['peak']:.0f} MB, {figures['peak'] - figures['floor']:.0f} over the floor"


def test_ten_times_the_rows(benchmark, line_of):
    def both():
        warm_up = {"rows": 1000, "steps": 2}
        return {n: footprint("table", warm_up, rows=n, steps=STEPS) for n in (ROWS, 10 * ROWS)}

    for rows, figures in benchmark.pedantic(both, rounds=1).items():
        line_of(
            "a run of erm and Sinkhorn on a synthetic fairness table", f"{rows:,} rows"
        ).notes += [
            f"{1000 * figures['step_seconds']:.2f} ms for each step of a model",
            f"encoded inputs of one seed {figures['encoded_megabytes']:.0f} MB",
            memory(figures),
        ]


@pytest.mark.parametrize("work", ["measure", "mmd", "sinkhorn"])
def test_large_clouds(benchmark, line_of, work):
    """`measure` at its defaults, which subsample for its divergences; the others with gradients."""
    figures = benchmark.pedantic(footprint, (work, {"points": 100}), {"points": POINTS}, rounds=1)
    line = line_of(f"{POINTS:,} points a side", work)
    line.notes += [f"{figures['seconds']:5.1f} s", memory(figures)]
