"""The parts of one table, such as pairs of domains, and the places of their mean."""

import numpy as np
import pandas as pd
import pytest

from dmharness.reporting import leaderboard, results, sections, testing
from dmharness.reporting.pooling import pooled

SEEDS, BLOCKS = 5, 20


def part(title, runs):
    stated = {"of": "any-toy", "title": title}
    return testing.table("any", {"score": "higher"}, runs, site=title[::4], part=stated)


def scored(hits):
    """The runs of a model that gets these rows right, whatever its seed."""
    blocks = np.arange(len(hits)) % BLOCKS
    changes = [hits[blocks != block].mean() - hits.mean() for block in range(BLOCKS)]
    return {"score": hits.mean(), "jackknife": testing.jackknife(score=changes)}


def mean_of(folder, *parts):
    testing.store(folder, *parts, seeds=SEEDS)
    (whole,) = pooled(sections.Sections().board(results.load(folder)[1]))
    return whole.mean


@pytest.mark.parametrize(("same_rows", "independent_parts"), [(True, 1), (False, 4)])
def test_the_error_of_the_mean_counts_each_test_row_once(tmp_path, same_rows, independent_parts):
    random, errors, rows = np.random.default_rng(0), [], 1000
    for _ in range(10):
        hits = random.random((4, rows)) < 0.8
        own = [hits[0]] * 4 if same_rows else hits
        parts = [part(f"{n} → t", {"erm": scored(each)}) for n, each in enumerate(own)]
        mean = mean_of(tmp_path, *parts)
        found = mean.score(mean.table.baseline, mean.table.record.columns[0])
        assert found.value == pytest.approx(np.mean(own))
        errors.append(found.total_error)
    binomial = np.sqrt(0.8 * 0.2 / (rows * independent_parts))
    assert np.mean(errors) == pytest.approx(binomial, rel=0.15)


def test_one_table_has_a_column_for_each_part_and_ranks_by_the_mean(tmp_path, no_drawing):
    noise = np.array([-0.002, -0.001, 0, 0.001, 0.002])
    there = {"erm": 0.7, "steady": 0.8, "uneven": 0.9, "partial": 0.99}
    back = {"erm": 0.7, "steady": 0.8, "uneven": 0.6, "partial": 0.99}
    runs = [
        {m: {"score": v + n * noise, "selection_score": v} for n, (m, v) in enumerate(own.items())}
        for own in (there, back)
    ]
    runs[1]["partial"] = {"status": "failed", "reason": "it diverged"}
    testing.store(tmp_path, part("a → b", runs[0]), part("b → a", runs[1]), seeds=SEEDS)
    leaderboard.write(tmp_path)

    page = (tmp_path / "README.md").read_text().replace("\N{NO-BREAK SPACE}", " ")
    assert "| Place | Method | a → b | b → a | Mean |" in page
    assert "| 1 | steady | 0.8000 | **0.8000** | 0.8000 ± 0.0020 |" in page
    assert "| unranked | partial | **0.9900** | failed | failed |" in page
    assert r"a $\rightarrow$ b" in (tmp_path / "tables/any-toy.tex").read_text()
    sheet = pd.read_csv(tmp_path / "standings.csv").query("table == 'any-toy'").dropna()
    found = [*zip(sheet["method"], sheet["place"], sheet["score"], strict=True)]
    assert found == [("steady", 1, 0.8), ("uneven", 2, 0.75), ("erm", 3, 0.7)]
