"""Whole runs on a backbone, and the models that they save."""

import json
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from typer.testing import CliRunner

import dmharness
from dmharness import Circumstances
from dmharness.backbones.checkpoints import in_folder
from dmharness.cli import app
from dmharness.errors import PredictionWarning, UserError
from dmharness.execution import work
from dmharness.execution.pool import PoolOptions
from dmharness.execution.runner import Run


def spec_of(task, backbone, methods=("erm",), **more):
    tasks = [{"task": "calibration", **task, "model": {"backbone": backbone}}]
    quick = {"seeds": 1, "trials": 0, "rivals": False, "train": {"steps": 40}}
    return {"methods": [*methods], "tasks": tasks, **quick, **more}


@pytest.fixture
def stacks(monkeypatch):
    """Returns how many stacks were trained since it was last called."""
    seen, run_stack = [], work.run_stack
    monkeypatch.setattr(work, "run_stack", lambda *given: seen.append(1) or run_stack(*given))
    return lambda: sum(seen.pop() for _ in range(len(seen)))


def saved(tmp_path):
    (folder,) = tmp_path.glob("out/models/*/")
    return folder


def test_a_folder_of_photographs_from_spec_to_prediction(run, copy_of, photographs, tmp_path):
    copy_of("vit", to="nets/vit")
    spec = spec_of({"dataset": {"file": str(photographs)}}, "nets/vit")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    results = run(tmp_path / "spec.yaml")
    assert (set(results["backbone"]), results["accuracy"][0]) == ({"nets/vit"}, 1)
    manifest = (tmp_path / "out/manifest.json").read_text()
    revision = in_folder("vit", tmp_path / "nets/vit").revision
    record = {"name": "nets/vit", "revision": revision}
    assert json.loads(manifest)["tables"][0]["backbone"] == record

    model = dmharness.load(saved(tmp_path))
    assert model.provenance["backbone"] == record
    assert str(tmp_path) not in (saved(tmp_path) / "model.json").read_text()
    assert list(model.predict([photographs / "red/3.png"])) == ["red"]
    assert list(model.predict(photographs / "blue/3.png")) == ["blue"]
    output = CliRunner().invoke(app, ["predict", str(saved(tmp_path)), str(photographs)]).stdout
    lines = [line.split(",") for line in output.splitlines()[1:]]
    assert len(lines) == 120
    assert all(line[-1].startswith(f"{line[0]}/") for line in lines)

    moved = shutil.move(tmp_path / "nets/vit", tmp_path / "moved")
    with pytest.raises(UserError, match=r"does not exist\.\nGive the folder .* --backbone"):
        dmharness.load(saved(tmp_path))
    assert dmharness.load(saved(tmp_path), backbone=moved).columns == ("image",)
    with pytest.raises(UserError, match="has changed since this model was trained"):
        dmharness.load(saved(tmp_path), backbone=copy_of("clip"))


def test_fairness_on_a_column_of_paths(run, recommend, tiny, photographs, tmp_path):
    files = sorted(photographs.glob("*/*"))
    frame = pd.DataFrame({"photo": map(str, files), "colour": [f.parent.name for f in files]})
    frame["sex"] = ["f", "m"] * 60
    frame.to_csv(tmp_path / "people.csv", index=False)
    dataset = {"file": str(tmp_path / "people.csv"), "label": "colour"}
    recommend(row := "mmd+group-thresholds")
    results = run(spec_of({"task": "fairness", "dataset": dataset}, tiny / "vit", [row]))
    assert set(results["status"]) == {"ok"}
    assert set(results["inputs"].dropna()) == {16}
    assert set(results["backbone"]) == {"vit"}
    assert str(tiny) not in (tmp_path / "out/manifest.json").read_text()
    model = dmharness.load(saved(tmp_path))
    assert model.columns == ("photo", "sex")
    with warnings.catch_warnings(action="ignore", category=PredictionWarning):
        assert (model.predict(frame) == frame["colour"]).all()


@pytest.mark.parametrize("method", ["erm", "boosted-trees", "logistic-regression"])
def test_text_beside_numbers_predicts_as_it_was_tested(
    run, recommend, tiny, table, tmp_path, method
):
    test = table[240:].reset_index(drop=True)
    dataset = {"file": table[:240], "test": test, "label": "liked"}
    recommend(method)
    run(spec_of({"dataset": dataset}, tiny / "bert", [method], train={"steps": 10}))
    model = dmharness.load(saved(tmp_path))
    assert model.provenance["method"] == method
    assert set(model.columns) == {"review", "age", "sex"}
    likelihoods = model.predict_proba(test)[np.arange(60), np.arange(60) % 2]
    reported = model.provenance["metrics"]["nll_scaled"]
    assert -np.log(likelihoods).mean() == pytest.approx(reported, rel=1e-3, abs=1e-6)
    with pytest.warns(PredictionWarning, match="no text in 1 row of 'review'"):
        assert np.isfinite(model.predict_proba(test[:1].assign(review=""))).all()
    with pytest.warns(PredictionWarning, match="in 'age', 100% are out of range"):
        model.predict(test.assign(age=900))


def test_backbones_make_tables_and_revisions_make_keys(run, copy_of, tmp_path, computed, stacks):
    bert, clip = copy_of("bert"), copy_of("clip")
    spec = spec_of({"task": "adaptation", "dataset": "shops"}, ["bert", "clip"], ["mmd"])
    (file := tmp_path / "spec.yaml").write_text(json.dumps(spec | {"train": {"steps": 5}}))
    results = run(file)
    names = {name: f"adaptation-shops-model.backbone={name}" for name in ("bert", "clip")}
    assert dict(zip(results["backbone"], results["table"], strict=True)) == names
    assert results.groupby("backbone")["inputs"].max().to_dict() == {"bert": 16, "clip": 12}
    assert (computed(), (first := stacks()) > 0) == (600, True)
    assert dmharness.load(tmp_path / "out/models" / names["bert"]).predict(["good"]).shape == (1,)
    computed()

    # A backbone that cannot be found counts as unchanged, and one that has changed is noticed.
    clip.rename(tmp_path / "away")
    assert run(file, only=names["bert"])[["table", "reason"]].equals(results[["table", "reason"]])
    assert (computed(), stacks()) == (0, 0)
    (tmp_path / "away").rename(clip)
    (bert / "notes.txt").write_text("another revision")
    assert set(run(file, only=names["clip"])["backbone"]) == {"clip"}
    run(file)
    assert (computed(), stacks()) == (300, first / 2)


@pytest.mark.slow
def test_a_worker_process_gets_the_features(run, tiny, shops):
    results = run(spec_of({"dataset": "shops"}, tiny / "bert"), time_limit=300)
    assert (set(results["status"]), results["accuracy"][0]) == ({"ok"}, 1)


def test_a_head_has_defaults_that_the_task_and_the_spec_override(cell_of):
    def settings(task, **sections):
        table = cell_of("erm", {"task": task, "dataset": "toy"}, **sections).table
        return table.model.values.latent, table.train.values.max_epochs

    model = {"backbone": "any"}
    assert settings("adaptation") == (32, None)
    assert settings("adaptation", model=model) == (64, 40)
    assert settings("adaptation", model=model, train={"steps": 900}) == (64, None)
    assert settings("fairness", model=model) == (16, 40)


@pytest.mark.parametrize(
    ("rival", "rows", "is_skipped"),
    [
        ("boosted-trees", 50, False),
        ("boosted-trees", 400, True),
        ("logistic-regression", 2000, False),
    ],
)
def test_trees_are_no_cheap_rival_on_wide_features(cell_of, rival, rows, is_skipped):
    cell = cell_of(rival, {"task": "calibration", "dataset": "toy"}, model={"backbone": "any"})
    known = Circumstances(input_shape=(2048,), classes=31, rows=rows)
    cell = replace(cell, listed=False, table=replace(cell.table, circumstances=known))
    assert bool(cell.skip_reason) == is_skipped


def test_a_dry_run_embeds_one_batch(tiny, shops, computed, feature_folder):
    spec = spec_of({"dataset": "shops"}, [tiny / "bert", "nobody/nothing"])
    lines = "\n".join(Run(spec, [shops], [], Console(quiet=True)).preview(None, PoolOptions(1)))
    assert "to compute the features that are not cached" in lines
    assert "leaves out the tables on nobody/nothing, which is not downloaded" in lines
    assert computed() == 9
    assert not feature_folder.exists()


@pytest.mark.parametrize(
    ("dataset", "backbone", "cause"),
    [
        ("shops", None, "'text' holds texts, which need a backbone"),
        ("shops", "vit", r"holds texts, and the backbone '.*vit' reads photographs"),
        ("shops", "absent", "does not exist"),
        ("german", "bert", "no files of photographs and no free text"),
    ],
)
def test_a_mismatch_stops_the_run_before_any_work(run, tiny, computed, dataset, backbone, cause):
    spec = spec_of({"dataset": "shops"}, tiny / "clip")
    spec["tasks"] += spec_of({"dataset": dataset}, backbone and tiny / backbone)["tasks"]
    with pytest.raises(UserError, match=cause):
        run(spec)
    assert computed() == 0
