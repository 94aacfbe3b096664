"""Whole runs, in which only the oracle may notice that the target has changed."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dmharness
from dmharness.checks.synthetic import ThreeDomains

TASK = {"task": "generalisation", "dataset": ThreeDomains.name}
SPEC = {"methods": ["coral"], "tasks": [TASK], "seeds": 2, "trials": 3, "train": {"steps": 20}}


class Inverted(ThreeDomains):
    def load(self, paths):
        data = super().load(paths)
        train, test = (
            replace(rows, features=rows.features.assign(c=9.0), labels=1 - rows.labels)
            for rows in (data.target.train, data.target.test)
        )
        return replace(data, target=replace(data.target, train=train, test=test))


@pytest.mark.slow
def test_another_target_changes_the_oracle_but_no_choice_and_no_saved_model(tmp_path):
    trials, forecasts = [], []
    for dataset in (ThreeDomains, Inverted):
        out = tmp_path / dataset.__name__
        results = dmharness.run(SPEC, out, add=dataset, jobs=1, quiet=True)
        assert (results["status"] == "ok").all()
        trials.append(pd.read_csv(out / "trials.csv"))
        (table,) = json.loads((out / "manifest.json").read_text())["tables"]
        model = dmharness.load(out / "models" / table["name"])
        forecasts.append(model.predict_proba(dataset().load({}).source.train.features))
    blind = ["weight", "train.learning_rate", "steps", "selection_score", "selected"]
    pd.testing.assert_frame_equal(trials[0][blind], trials[1][blind])
    assert np.array_equal(*forecasts)
    assert trials[0]["oracle_score"].max() > 0.7 > 0.4 > trials[1]["oracle_score"].min()

    assert set(results.query("role == 'oracle'")["method"]) == {"erm", "coral", "target-trained"}
    assert list(table["validation_rows"]) == ["source", "at -0.5"]
    assert table["test_rows"]["target"] == 120
    page = (out / "README.md").read_text()
    assert "to the unseen target" in page
    assert "The choice rests on the sources alone" in page
