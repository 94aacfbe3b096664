"""`evaluate_on: all` and `centre_domains`."""

import json
from dataclasses import replace

import numpy as np
import pytest

import dmharness
from dmharness import UNLABELLED, DataError, Predictions
from dmharness.data import domains
from dmharness.data.splitting import prepare

TASK = {"task": "adaptation", "dataset": "shifted"}


@pytest.fixture
def task_of(cell_of):
    return lambda **options: cell_of("erm", TASK | options).table.default_task()


def target_of(split):
    return split.where(split.groups == split.groups.max())


def whole(data):
    return domains.joined([data.target.train, data.target.test])


def test_the_whole_target_is_trained_on_without_labels_and_scored(task_of, dataset):
    data = dataset("shifted")
    problem, usual = (task_of(evaluate_on=on).prepare(data, 1, 0.2) for on in ("all", "test"))
    train, validation, test = map(target_of, (problem.train, problem.validation, problem.test))
    assert np.array_equal(test.inputs, problem.encoder(whole(data).features))
    assert np.array_equal(test.labels, whole(data).labels)
    assert len(set(test.units)) == 800
    for split in (train, validation):
        assert np.array_equal(split.inputs, test.inputs)
        assert np.array_equal(split.units, test.units)
        assert (split.labels == UNLABELLED).all()
    assert np.array_equal(*(p.train.inputs[p.train.labelled] for p in (problem, usual)))


def test_the_target_trained_oracle_is_not_scored_on_its_training_rows(task_of, dataset):
    task, data = task_of(evaluate_on="all"), dataset("shifted")
    problem = task.prepare(task.oracle_data(data)["target-trained"], 0, 0.2)
    taught = {row.tobytes() for row in problem.train.inputs[problem.train.labelled]}
    assert len(target_of(problem.test).labels) == 200
    assert not taught & {row.tobytes() for row in problem.test.inputs}
    assert not problem.has_oracle


def test_an_entity_whose_labels_were_trained_on_is_never_scored(task_of, dataset):
    def numbered(domain, first):
        train = replace(domain.train, entities=first + np.arange(len(domain.train.labels)))
        return replace(domain, train=train)

    data = dataset("shifted")
    data = replace(data, source=numbered(data.source, 0), target=numbered(data.target, 750))
    problem = prepare(task_of(evaluate_on="all"), replace(data, reading={"own": 1}), 0, 0.2)
    assert len(target_of(problem.train).labels) == 800
    assert np.array_equal(target_of(problem.test).labels, whole(data).labels[50:])


def test_the_copies_of_the_target_in_several_folds_are_not_neighbours(task_of, dataset):
    task = task_of(evaluate_on="all")
    rows = task.prepare(dataset("shifted"), 0, 0.2).validation
    logits = np.random.default_rng(0).normal(size=(len(rows.labels), 3))
    fold = Predictions(rows.inputs, logits, logits, rows.labels, rows.groups)
    assert task.score(Predictions.joined([fold] * 5)) == pytest.approx(task.score(fold))


def test_only_scorers_that_carry_a_warning_reward_mere_confidence(task_of, dataset):
    from dmharness.plugins.adaptation.dmharness_adaptation.report import REWARD_CONFIDENCE

    rows = task_of().prepare(dataset("shifted"), 0, 0.2).validation
    logits = rows.inputs[:, :3].astype(np.float64)
    plain = Predictions(rows.inputs, logits, logits, rows.labels, rows.groups)
    sharp = plain.with_logits(np.where(rows.labelled[:, None], logits, 5 * logits))
    for scorer in ("neighbours", "source_accuracy", "weighted_accuracy", "dev", *REWARD_CONFIDENCE):
        task = task_of(scorer=scorer)
        assert (task.score(sharp) != task.score(plain)) == (scorer in REWARD_CONFIDENCE), scorer


def test_each_domain_is_centred_on_its_own_training_rows(task_of, dataset):
    def moved(rows, by):
        return replace(rows, features=rows.features + np.float32(by))

    data, task = dataset("shifted"), task_of(centre_domains=True)
    other = replace(data.source, name="far", train=moved(data.source.train, 7))
    problem = task.prepare(replace(data, others=(other,)), 0, 0.2)
    for group in range(3):
        assert np.abs(problem.train.inputs[problem.train.groups == group].mean(0)).max() < 1e-4
    # The test rows of `far` were not moved, so they lie off its centre.
    assert problem.test.inputs[problem.test.groups == 1].mean() < -1
    assert np.array_equal(
        target_of(problem.test).inputs, problem.encoder(data.target.test.features)
    )


def test_a_table_cannot_be_centred(task_of, dataset):
    data = dataset("toy")
    with pytest.raises(DataError, match="feature vectors, and not a table"):
        task_of(centre_domains=True).prepare(
            replace(data, target=replace(data.source, name="again")), 0, 0.2
        )


def test_choosing_domains_keeps_the_other_fields_of_the_data(dataset):
    known = {"reading": {"a": 1}, "media": {"b": "text"}, "is_scores": True}
    chosen = domains.choose(replace(dataset("shifted"), **known), [], "here")
    for each in (chosen, domains.target_trained(chosen)["target-trained"]):
        assert {name: getattr(each, name) for name in known} == known


def test_the_saved_model_repeats_the_reported_accuracy_on_raw_rows(toys, dataset, tmp_path):
    task = TASK | {"evaluate_on": "all", "centre_domains": True, "scorer": "information"}
    spec = {"methods": ["mcc"], "tasks": [task], "seeds": 2, "trials": 0, "train": {"steps": 30}}
    dmharness.run(spec, tmp_path, add=toys[1], jobs=1, quiet=True)
    (table,) = json.loads((tmp_path / "manifest.json").read_text())["tables"]
    assert table["test_rows"] == {"here": 200, "there": 800}
    model, rows = dmharness.load(tmp_path / "models" / table["name"]), whole(dataset("shifted"))
    with pytest.warns(UserWarning, match="out of range"):
        accuracy = np.mean(model.predict(rows.features) == model.classes[rows.labels])
    (cell,) = (c for c in table["cells"] if c["method"] == model.provenance["method"])
    assert accuracy == pytest.approx(cell["saved"]["target_accuracy"])
    assert accuracy > 0.9
    page = (tmp_path / "README.md").read_text()
    for phrase in ("also trained on", "only target rows", "confidence, which", "scored only on"):
        assert phrase in page
