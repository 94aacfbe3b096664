"""Several domains, and targets with few labels or none."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import dmharness
from dmharness.contracts.data import UNLABELLED, Data, Dataset, Domain, Rows
from dmharness.contracts.task import Batch
from dmharness.errors import DataError, SpecError

TASK = {"task": "adaptation", "dataset": "shifted"}


def domain(name, count, shift=0.0, classes=3, hidden=slice(0)):
    generator = np.random.default_rng(count)

    def rows(count):
        labels = generator.permutation(count) % classes
        points = 4 * np.eye(3)[labels] + generator.normal(size=(count, 3)) + shift
        labels[hidden] = UNLABELLED
        return Rows(pd.DataFrame(points, columns=[*"xyz"]), labels)

    return Domain(name, rows(count), rows(count // 2))


def towns(**target):
    others = (domain("oslo", 90, 0.3), domain("rome", 60, -0.3))
    return Data(("a", "b", "c"), domain("bern", 150), domain("kyiv", 200, 0.5, **target), others)


@pytest.fixture
def task_of(cell_of):
    return lambda **options: cell_of("erm", TASK | options).table.default_task()


@pytest.fixture
def run(tmp_path):
    def run(data, **options):
        class Towns(Dataset):
            name = "towns"

            def load(self, paths):
                return data

        task = {"task": "adaptation", "dataset": "towns", **options}
        spec = {"methods": ["mmd"], "tasks": [task], "seeds": 2, "trials": 2}
        spec["train"] = {"steps": 30}
        results = dmharness.run(spec, tmp_path, add=Towns, jobs=1, quiet=True)
        assert (results["status"] == "ok").all()
        (table,) = json.loads((tmp_path / "manifest.json").read_text())["tables"]
        return results, table, (tmp_path / "README.md").read_text()

    return run


@pytest.mark.parametrize(
    ("options", "name", "groups"),
    [
        ({}, "", ("bern", "oslo", "rome", "kyiv")),
        ({"target": "bern"}, "-to-bern", ("kyiv", "oslo", "rome", "bern")),
        ({"source": "rome"}, "-from-rome", ("rome", "kyiv")),
        (
            {"source": ["rome", "kyiv"], "target": "oslo"},
            "-from-rome+kyiv-to-oslo",
            ("kyiv", "rome", "oslo"),
        ),
    ],
)
def test_the_options_pick_the_domains_and_name_the_table(cell_of, options, name, groups):
    data, table = towns(), cell_of("erm", TASK | options).table
    problem = table.default_task().prepare(data, 0, 0.2)
    assert (table.name, problem.groups) == (f"adaptation-shifted{name}", groups)
    by_name = {each.name: each for each in data.domains}
    for group, each in enumerate(groups):
        assert (
            problem.test.labels[problem.test.groups == group] == by_name[each].test.labels
        ).all()
    for split in (problem.train, problem.validation):
        assert (split.labelled == (split.groups < len(groups) - 1)).all()


def test_a_list_of_targets_multiplies_out(cell_of):
    last = cell_of("erm", TASK | {"target": ["oslo", "rome"]})
    assert last.table.name == "adaptation-shifted-to-rome"


def test_an_empty_list_of_sources_is_refused(task_of):
    with pytest.raises(SpecError, match="source"):
        task_of(source=[])


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (towns(), {"target": "Olso"}, "target: .*nearest is 'oslo'"),
        (towns(), {"source": ["bern", "roma"]}, "source: .*nearest is 'rome'"),
        (towns(), {"source": "kyiv"}, "both a source and the target"),
        (towns(hidden=slice(None)), {"target": "bern"}, "'kyiv' has no labels"),
        (towns(classes=1), {"source": "kyiv", "target": "bern"}, "one class only"),
        (replace(towns(), classes=()), {}, "real number"),
        (replace(towns(), target=None), {}, "names no target"),
        (replace(towns(), others=(domain("bern", 30),)), {}, "same name"),
        (
            replace(towns(), target=Domain("flat", *[Rows(np.eye(3), np.arange(3))] * 2)),
            {},
            "differ in their inputs: column 'x'",
        ),
    ],
)
def test_unfit_domains_are_refused_with_the_cause(task_of, data, options, cause):
    with pytest.raises(DataError, match=cause):
        task_of(**options).prepare(data, 0, 0.2)


def test_each_source_is_matched_with_the_target_whose_labels_stay_unseen(task_of):
    latent, logits = torch.randn(2, 1, 9, 3)
    labels = torch.tensor([[0, 1, 2, 2, 2, *[UNLABELLED] * 4]])
    conditions = task_of().clouds(Batch(latent, labels, latent, logits, None, [2, 3, 4]))
    assert [[c.points.shape[1] for c in clouds] for clouds in conditions] == [[2, 4], [3, 4]]
    source, target = conditions[1]
    assert source.beliefs.tolist() == [[[0, 0, 1]] * 3]
    assert torch.allclose(target.beliefs, logits[:, 5:].softmax(2))


@pytest.mark.parametrize("hidden", [slice(None), slice(0, None, 2)])
def test_training_is_the_same_whichever_target_labels_are_known(task_of, hidden):
    full, fewer = (task_of().prepare(data, 0, 0.2) for data in (towns(), towns(hidden=hidden)))
    for split in ("train", "validation"):
        for part in ("inputs", "labels", "groups"):
            assert np.array_equal(*(getattr(getattr(p, split), part) for p in (full, fewer)))


def test_no_target_row_shapes_the_encoding(task_of):
    moved = replace(towns(), target=domain("kyiv", 200, shift=9))
    first, second = (task_of().prepare(data, 0, 0.2).train for data in (towns(), moved))
    assert np.array_equal(first.inputs[first.labelled], second.inputs[second.labelled])


def test_unlabelled_rows_of_a_source_are_left_out(task_of):
    task = task_of(source="kyiv", target="bern")
    problem = task.prepare(towns(hidden=slice(0, None, 2)), 0, 0.2)
    assert problem.test.labelled.all()
    assert np.bincount(problem.test.groups).tolist() == [50, 75]


def test_a_few_target_labels_give_metrics_but_no_oracle(task_of):
    data, task = towns(hidden=slice(4, None)), task_of()
    problem = task.prepare(data, 0, 0.2)
    assert (problem.withheld_labels, task.oracle_data(data)) == (None, {})
    assert task.columns_for(problem)[0].name == "target_accuracy"


def test_several_sources_and_a_partly_labelled_target_that_lacks_a_class(run):
    results, table, page = run(towns(classes=2, hidden=slice(0, None, 2)))
    assert table["test_rows"] == {"bern": 75, "oslo": 45, "rome": 30, "kyiv": 100}
    means = results[results["role"] != "oracle"].groupby("method").mean(numeric_only=True)
    assert means.loc["erm", "target_accuracy"] > 0.9
    assert means.loc["constant", "source_accuracy"] == pytest.approx(1 / 3)
    trained = results[results["method"] == "target-trained"]
    assert trained["target_accuracy"].min() > 0.9 > 2 / 3 >= trained["source_accuracy"].max() - 0.01
    assert "from bern, oslo and rome to kyiv" in page
    assert "only the 50 labelled test rows of 100" in page


def test_the_oracle_decides_by_the_metric_of_the_table_where_the_target_has_a_rare_class(tmp_path):
    random, town = np.random.default_rng(0), np.repeat(["bern", "oslo"], 1000)
    label = random.random(2000) < np.where(town == "bern", 0.5, 0.1)
    table = pd.DataFrame({"x": random.normal(label), "town": town, "y": label})
    dataset = {"file": table, "label": "y", "domain": "town"}
    task = {"task": "adaptation", "dataset": dataset, "target": "oslo", "train": {"steps": 100}}
    spec = {"methods": ["erm"], "tasks": [task], "seeds": 1, "trials": 0}
    rows = dmharness.run(spec, tmp_path, jobs=1, quiet=True).set_index("method")
    assert rows["target_accuracy"]["target-trained"] > 0.85


def test_a_target_without_labels_is_ranked_by_the_label_free_score(run):
    results, table, page = run(towns(hidden=slice(None)), scorer="information")
    assert set(results["role"]) == {"baseline", "method", "reference"}
    assert results[["target_accuracy", "accuracy", "nll"]].isna().all(axis=None)
    scores = results.groupby("method")["label_free_score"].mean()
    assert scores["erm"] > 0.3 > 1e-9 > abs(scores["constant"])
    assert "label_js_distance" not in table["facts"]
    assert "Ranked by test label-free score" in page
    assert "Target accuracy is unknown: the target has no labels" in page
    assert "its accuracy cannot be known" in page
    assert "target-trained" not in page
