from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import dmharness

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture(scope="session")
def loans():
    def loans(count, seed, shift=0.0):
        generator = np.random.default_rng(seed)
        male = generator.random(count) < 0.6
        income = generator.normal(male + shift).round(3)
        region = generator.choice(["north", "south", "east"], count)
        risk = income - shift + (region == "east") + generator.normal(0, 0.5, count)
        return pd.DataFrame(
            {
                "income": np.where(generator.random(count) < 0.1, np.nan, income),
                "region": np.where(generator.random(count) < 0.1, None, region),
                "owner": generator.random(count) < 0.5,
                "sex": np.where(male, "m", "f"),
                "paid": np.where(risk > 1, "yes", "no"),
                "amount": (5000 + 300 * risk).round(2),
            }
        )

    return loans


@pytest.fixture(scope="session")
def train(toys):
    """Runs one table briefly, without drawing pages. Gives the folder of its model."""

    def train(folder, task, methods=("mmd",), *, add=(), only=(), **sections):
        spec = {"seeds": 2, "trials": 0, "methods": list(methods), "tasks": [task]}
        spec |= {"train": {"steps": 30, "batch_size": 64}, "rivals": False} | sections
        with patch("dmharness.reporting.leaderboard.write", lambda folder: []):
            results = dmharness.run(
                spec, folder, add=[*toys, *add], only=only, jobs=1, device="cpu", quiet=True
            )
        assert not (results["status"] == "failed").any(), results["reason"].tolist()
        return folder / "models" / results["table"][0]

    return train


@pytest.fixture(scope="session")
def format_1():
    """A fairness model of `vaub` on `loans`, with some rows and its answers to them.

    It was saved in the first format. Later versions must open it as it is: never make it afresh.
    """
    return FORMAT_1
