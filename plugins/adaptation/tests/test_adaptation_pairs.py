"""`pairs`: one table with a column for each pair of domains."""

import numpy as np
import pandas as pd
import pytest

import dmharness
from dmharness.errors import UserError
from dmharness.execution.preflight import chosen_cells
from dmharness.spec.resolve import plan

TRAIN = {"seeds": 1, "trials": 0, "train": {"steps": 20}, "model": {"hidden": [8], "latent": 2}}


@pytest.fixture
def tables_of(installed):
    def tables_of(**task):
        spec = {"methods": ["erm"], "tasks": [{"task": "adaptation", **task}]}
        return [cell.table for cell in plan(spec, installed, say=pytest.fail).cells]

    return tables_of


def test_all_pairs_are_planned_without_reading_the_data(tables_of):
    tables = tables_of(dataset="office31", pairs="all", model={"backbone": "some/model"})
    assert {table.part.of for table in tables} == {"adaptation-office31"}
    assert [table.part.title for table in tables] == [
        *("amazon → dslr", "amazon → webcam", "dslr → amazon", "dslr → webcam"),
        *("webcam → amazon", "webcam → dslr"),
    ]
    assert tables[0].name == "adaptation-office31-from-amazon-to-dslr"


def test_each_setting_has_a_table_of_pairs(tables_of):
    pairs = [["books", "dvd"], ["dvd", "books"]]
    tables = tables_of(dataset="amazon", pairs=pairs, scorer=["dev", "neighbours"])
    wholes = [f"adaptation-amazon-scorer={name}" for name in ("dev", "neighbours")]
    assert [table.part.of for table in tables] == [wholes[0]] * 2 + [wholes[1]] * 2


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"dataset": "adult", "pairs": "all"}, "adult names none"),
        ({"dataset": "heart", "pairs": "all", "target": "hungary"}, "not both"),
        ({"dataset": "heart", "pairs": [["a", "b"], ["a", "b"]]}, "lists a pair twice"),
    ],
)
def test_pairs_that_cannot_be_run_are_refused(tables_of, task, cause):
    with pytest.raises(UserError, match=cause):
        tables_of(**task)


def test_a_pair_has_the_results_of_its_own_table_and_the_mean_is_theirs(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=400), "town": np.repeat(["bern", "oslo"], 200)})
    frame["y"] = frame["x"] + random.normal(size=400) > 0
    task = {"task": "adaptation", "dataset": {"file": frame, "label": "y", "domain": "town"}}

    def run(name, **options):
        spec = TRAIN | {"methods": ["erm"], "tasks": [task | options]}
        rows = dmharness.run(spec, tmp_path / name, jobs=1, device="cpu", quiet=True)
        return rows.query("role == 'baseline'").set_index(["source", "target"])

    both, one = run("all", pairs="all"), run("one", source="oslo", target="bern")
    assert list(both.index) == [("bern", "oslo"), ("oslo", "bern")]
    assert both.loc[("oslo", "bern"), "nll"] == one["nll"].item()
    sheet = pd.read_csv(tmp_path / "all/standings.csv").set_index("table")
    assert sheet.loc["adaptation-data", "score"] == pytest.approx(both["target_accuracy"].mean())
    assert "| bern → oslo | oslo → bern | Mean |" in (tmp_path / "all/README.md").read_text()


def test_only_takes_the_name_of_a_table_of_pairs(installed):
    tasks = [
        {"task": "adaptation", "dataset": each, "pairs": "all"} for each in ("heart", "amazon")
    ]
    cells = plan({"methods": ["mmd", "coral"], "tasks": tasks}, installed, say=pytest.fail).cells
    chosen = chosen_cells(cells, ["adaptation-heart/mmd"])
    assert [(each.table.dataset.name, each.label) for each in chosen] == [
        *(("heart", "erm"), ("heart", "mmd"))
    ] * 12
