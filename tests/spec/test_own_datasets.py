import json

import cloudpickle
import numpy as np
import pandas as pd
import pytest

from dmharness.data.files import load_datasets
from dmharness.errors import SpecError
from dmharness.spec.models import Spec
from dmharness.spec.resolve import plan


def datasets_of(result):
    return [cell.table.dataset for cell in result.cells if cell.role == "baseline"]


def test_names_are_safe_and_distinct_and_equal_entries_are_one(plan_dict):
    files = ["a/Prêts 2024.csv", "b/prets_2024.csv", "census.csv", "../...csv", "données/表.xlsx"]
    entries = [{"file": file, "label": "y"} for file in files]
    entries.append({"file": files[0], "label": "z", "name": "../../up"})
    again = {"file": "./a/Prêts 2024.csv", "label": "y"}
    tasks = [{"task": "plain", "dataset": entries}, {"task": "fair", "dataset": again}]
    *distinct, last = datasets_of(plan_dict(tasks=tasks))
    names = [dataset.name for dataset in distinct]
    assert names == ["Prets_2024", "prets_2024-2", "census-own", "data", "data-2", "up"]
    assert last is distinct[0]


def test_paths_start_at_the_spec_and_a_task_keeps_its_column(registry, tmp_path):
    rows = "".join(f"{i % 3},c{i},{i},{i % 2}\n" for i in range(40))
    (tmp_path / "mine.csv").write_text("a,Clinic Name,latent,y\n" + rows)
    (tmp_path / "s.yaml").write_text(
        "methods: [kernel]\n"
        "tasks: [{task: fair, dataset: {file: mine.csv, label: y}, sensitive: clinic name}]"
    )
    result, said = plan(tmp_path / "s.yaml", registry, say=pytest.fail), []
    loaded = load_datasets(datasets_of(result), None, said.append)["mine"]
    assert list(loaded.data.source.train.features) == ["a", "Clinic Name"]
    assert [file.path for file in loaded.record.files] == ["mine.csv"]
    assert said[0].startswith("mine.csv: 40 rows")


@pytest.mark.parametrize("as_spec", [dict, Spec.model_validate])
def test_data_and_folders_reach_neither_work_items_nor_the_manifest(registry, tmp_path, as_spec):
    frame = pd.DataFrame({"a": np.linspace(0, 1, 50_000), "y": np.arange(50_000) % 2})
    entries = [
        {"file": frame, "label": "y", "target": tmp_path / "new.csv"},
        {"file": frame[["a"]], "label": frame.y, "test": (frame[["a"]], frame.y.to_numpy())},
    ]
    spec = as_spec({"methods": ["kernel"], "tasks": [{"task": "plain", "dataset": entries}]})
    result = plan(spec, registry, say=pytest.fail)
    stored = json.dumps(result.spec.model_dump(mode="json", exclude_none=True))
    assert '"<DataFrame of 50000 x 2>"' in stored
    assert '"target": "new.csv"' in stored
    dataset = datasets_of(result)[1]
    pickled = cloudpickle.dumps(dataset)
    assert len(pickled) < 2000
    assert cloudpickle.loads(pickled).name == "data-2"
    assert len(dataset().load({}).source.test.labels) == 50_000


def test_a_frame_in_place_of_the_entry_is_told_where_to_go(plan_dict):
    with pytest.raises(SpecError, match=r"goes under `dataset: {file: ...}`"):
        plan_dict(tasks=[{"task": "plain", "dataset": pd.DataFrame({"a": [1]})}])


def test_a_target_that_no_task_reads_is_refused(installed):
    def planned(task):
        entry = {"task": task, "dataset": {"file": "a.csv.gz", "target": "b.csv", "label": "y"}}
        return plan({"methods": ["mmd"], "tasks": [entry]}, installed, say=pytest.fail)

    for task in ("calibration", "fairness"):
        with pytest.raises(SpecError, match=f"dataset.target: `target` has no effect.* {task} "):
            planned(task)
    assert {each.name for each in datasets_of(planned(["calibration", "adaptation"]))} == {"a"}
