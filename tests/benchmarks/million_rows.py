"""Reads a wide CSV in a process of its own, and prints the time and memory that it took.

python million_rows.py ours|pandas FILE
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

NUMERIC, CATEGORICAL = 20, 8


def write(path, rows):
    """30 columns: numbers with gaps, categories with stray spaces, a group and the label."""
    generator = np.random.default_rng(0)
    size = min(rows, 100_000)
    for start in range(0, rows, size):
        numbers = generator.normal(size=(size, NUMERIC)).round(4)
        frame = pd.DataFrame(numbers).add_prefix("x")
        frame.iloc[:, :4] = frame.iloc[:, :4].mask(generator.random((size, 4)) < 0.02)
        for index in range(CATEGORICAL):
            names = [f"kind {chr(97 + kind)}" for kind in range(3 * index + 3)]
            frame[f"c{index}"] = generator.choice([*names, " Kind A"], size)
        frame["sex"] = generator.choice(["female", "male"], size)
        frame["y"] = np.where(numbers[:, 5] + generator.logistic(size=size) > 1, "yes", "no")
        frame.to_csv(path, index=False, mode="a", header=not start, na_rep="NA")


def ours(path):
    from dmharness.data.files import load_datasets
    from dmharness.execution.preflight import checked_problem
    from dmharness.registry import Registry
    from dmharness.spec.resolve import plan

    task = {"task": "fairness", "dataset": {"file": path, "label": "y"}, "sensitive": "sex"}
    table = plan({"methods": ["mmd"], "tasks": [task]}, Registry.discover(), say=len).cells[0].table
    yield "start"
    (loaded,) = load_datasets([table.dataset], None, len).values()
    yield "read"
    checked_problem(table, loaded.data, len)
    yield "prepare"


def pandas(path):
    """What a careful user writes by hand. It takes no digests, and checks little."""
    from sklearn.model_selection import train_test_split

    yield "start"
    frame = pd.read_csv(path, na_values=["?"]).dropna(subset="y")
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = frame[name].str.strip().str.lower().astype("category")
    assert not np.isinf(frame.select_dtypes("number")).any(axis=None)
    train_test_split(frame, test_size=0.2, stratify=frame.y.cat.codes, random_state=0)
    yield "read"


if __name__ == "__main__":
    figures, before = {}, 0.0
    for stage in {"ours": ours, "pandas": pandas}[sys.argv[1]](sys.argv[2]):
        figures[stage], before = time.process_time() - before, time.process_time()
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps(figures | {"peak": 1024 * int(peak)}))
