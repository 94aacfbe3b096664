import re

import pytest

import dmharness
from dmharness.contracts.options import Search, declared_ranges
from dmharness.errors import SpecError
from dmharness.spec.models import TrainOptions
from dmharness.spec.resolve import plan


def fair(**options):
    return {"task": "fair", "dataset": "census", **options}


def tables(result):
    return [cell.table for cell in result.cells if cell.role == "baseline"]


def names(result):
    return [table.name for table in tables(result)]


def test_cells_are_the_product_in_spec_order_with_erm_first(plan_dict):
    result = plan_dict(
        methods=["sampled", "kernel"],
        tasks=[fair(site=["logit", "latent"]), {"task": "plain", "dataset": ["loans", "census"]}],
    )
    assert [(cell.name, cell.role, bool(cell.skip_reason)) for cell in result.cells] == [
        (f"{table}/{method}", "baseline" if method == "erm" else "method", method == "sampled")
        for table in ("fair-census-logit", "fair-census-latent", "plain-loans", "plain-census")
        for method in ("erm", "sampled", "kernel")
    ]


def test_defaults(plan_dict):
    spec = plan_dict().spec
    assert (spec.name, spec.seeds, spec.trials) == ("run", 5, 16)
    assert plan_dict(trials=0).spec.trials == 0


def test_listing_erm_changes_nothing(plan_dict):
    assert plan_dict(methods=["kernel", "erm"]).cells == plan_dict().cells
    assert plan_dict().cells[0].parts[0].options.ranges == {}


def test_added_methods_come_last_unless_the_spec_names_them(plan_dict):
    result = plan_dict(["sampled", "kernel"], methods=[{"method": "kernel", "weight": 2}])
    assert [cell.label for cell in result.cells] == ["erm", "kernel", "sampled"]
    assert result.cells[1].parts[0].options.values.weight == 2


def test_a_spec_object_and_its_stored_form_give_the_same_cells(plan_dict, registry):
    keys = {
        "methods": ["kernel", {"method": "kernel", "label": "b", "blur": {"low": 1, "high": 2}}],
        "tasks": [fair(site=["latent", "logit"], train={"steps": 3})],
    }
    expected = plan_dict(["sampled"], **keys)
    from_object = plan(dmharness.Spec(**keys), registry, added_methods=["sampled"], say=print)
    assert from_object == expected
    assert plan(expected.spec.model_dump(mode="json"), registry, say=print) == expected


def test_stated_values_are_fixed_and_the_others_tuned(plan_dict):
    cell = plan_dict(methods=[{"method": "kernel", "weight": 1.0}], tasks=[fair()]).cells[1]
    assert cell.parts[0].options.ranges == {"blur": Search(0.1, 2.0, log=False)}
    assert cell.table.options.ranges == {"scale": Search(0.5, 2.0)}
    fixed = plan_dict(tasks=[fair(scale=1.0)], train={"learning_rate": 0.5}).cells[1]
    assert not {"task.scale", "train.learning_rate"} & fixed.search_space.keys()
    assert fixed.table.train.values.learning_rate == 0.5


def test_ranges_override_and_keep_the_declared_scale(plan_dict):
    span = {"low": 2, "high": 4}
    cell = plan_dict(
        methods=[{"method": "kernel", "weight": span, "blur": span, "noise": span}],
        tasks=[fair(scale={**span, "log": False})],
        train={"weight_decay": {**span, "log": True}},
    ).cells[1]
    assert cell.parts[0].options.ranges == {
        "weight": Search(2, 4, log=True),
        "blur": Search(2, 4, log=False),
        "noise": Search(2, 4, log=False),
    }
    assert cell.search_space["task.scale"] == Search(2, 4, log=False)
    assert cell.search_space["train.weight_decay"] == Search(2, 4, log=True)
    assert cell.parts[0].options.values.weight == 2, "an untuned run must also lie within the range"


def test_model_and_train_merge_key_by_key(plan_dict):
    own, other = tables(
        plan_dict(
            tasks=[fair(train={"steps": 11}), {"task": "plain", "dataset": "census"}],
            model={"latent": 4},
            train={"steps": 9, "batch_size": 12},
        )
    )
    assert own.model.values == own.family.Options(latent=4, hidden=(5,))
    assert own.train.values == TrainOptions(
        steps=11, batch_size=12, patience=2, learning_rate=0.004
    )
    assert own.train.ranges == declared_ranges(TrainOptions), "a task's default is not stated"
    assert other.model.values == other.family.Options(latent=4)
    assert other.train.values == TrainOptions(steps=9, batch_size=12)


def test_a_value_and_a_range_replace_each_other(plan_dict):
    span = {"learning_rate": {"low": 0.1, "high": 0.2, "log": True}}
    value = {"learning_rate": 0.3}
    (fixed,) = tables(plan_dict(train=span, tasks=[fair(train=value)]))
    (tuned,) = tables(plan_dict(train=value, tasks=[fair(train=span)]))
    assert "learning_rate" not in fixed.train.ranges
    assert tuned.train.ranges["learning_rate"] == Search(0.1, 0.2)


@pytest.mark.parametrize(
    ("options", "suffixes"),
    [
        ({"sensitive": ["sex", "race"]}, [""]),
        ({"model": {"hidden": [8, 4]}}, [""]),
        ({"cuts": []}, [""]),
        ({"sensitive": ["sex", ["sex", "race"]]}, ["-sensitive=sex", "-sensitive=sex+race"]),
        ({"floor": [0.8, 0.9], "sensitive": "race"}, ["-floor=0.8", "-floor=0.9"]),
        ({"model": {"hidden": [[8], [8, 4]]}}, ["-model.hidden=8", "-model.hidden=8+4"]),
        ({"train": {"steps": [1, 2]}}, ["-train.steps=1", "-train.steps=2"]),
    ],
)
def test_a_list_multiplies_unless_the_option_takes_it(plan_dict, options, suffixes):
    expected = [f"fair-census-latent{suffix}" for suffix in suffixes]
    assert names(plan_dict(tasks=[fair(**options)])) == expected


def test_only_colliding_tables_get_longer_names(plan_dict):
    tasks = [fair(site=["latent", "logit"]), fair(sensitive="race")]
    assert names(plan_dict(tasks=tasks)) == [
        "fair-census-latent-sensitive=sex",
        "fair-census-logit",
        "fair-census-latent-sensitive=race",
    ]


def test_table_names_are_distinct_file_names_whatever_the_options(plan_dict):
    columns = ["../a", "..\\a", "a b", "a*b", "Sex", "sex", "end.", "x" * 300, "x" * 301]
    found = names(plan_dict(tasks=[fair(sensitive=column) for column in columns]))
    assert len({name.lower() for name in found}) == len(columns)
    assert all(re.fullmatch(r"[\w.+=-]{1,120}(?<!\.)", name) for name in found)


def test_a_label_lets_a_method_appear_twice(plan_dict):
    result = plan_dict(methods=["kernel", {"method": "kernel", "label": "l1", "p": 1}])
    assert [(c.label, c.parts[0].options.values.p) for c in result.cells[1:]] == [
        ("kernel", 2),
        ("l1", 1),
    ]


def method(**options):
    return {"methods": [{"method": "kernel", **options}]}


def task(**options):
    return {"tasks": [fair(**options)]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trial": 3}, "spec.trial: unknown key 'trial'. The nearest is 'trials'"),
        ({"seed": -1}, "spec.seed: "),
        ({"rivals": "boosted-trees"}, "spec.rivals: "),
        ({"seeds": 0}, "spec.seeds: must be greater than or equal to 1, not 0"),
        ({"seeds": True}, "spec.seeds: must be a whole number, not true"),
        ({"trials": "3"}, "spec.trials: must be a whole number, not the text '3'"),
        ({"name": "../up"}, "spec.name: '../up' cannot name a folder"),
        ({"name": ".."}, "spec.name: '..' cannot name a folder"),
        ({"name": "a\\b"}, "cannot name a folder"),
        ({"methods": []}, "spec.methods: the list is empty"),
        ({"methods": "kernel"}, "spec.methods: must be a list, not the text 'kernel'"),
        ({"methods": ["kernl"]}, "methods[0]: unknown method 'kernl'. The nearest is 'kernel'"),
        ({"methods": [{"methd": "kernel"}]}, "unknown key 'methd'. The nearest is 'method'"),
        ({"methods": ["kernel", "kernel"]}, "methods[1]: repeats the method at spec.methods[0]"),
        ({"methods": ["kernel", {"method": "kernel", "p": 1}]}, "its own `label`"),
        ({"methods": ["kernel", {"method": "kernel", "label": "b"}]}, "repeats the method"),
        ({"methods": [{"method": "erm", "weight": 1}]}, "erm is the baseline"),
        (method(label="ERM"), "label: 'ERM' is the name of another method"),
        (method(label="a/b"), "label: must be up to 64 letters"),
        (method(label="constant") | task(), "fair has a row 'constant' of its own"),
        (method(lable="a"), "unknown key 'lable'. The nearest is 'label'"),
        (method(wieght={"low": 1, "high": 2}), "unknown key 'wieght'. The nearest is 'weight'"),
        (method(weight=True), "weight: must be a number, not true"),
        (method(weight="3"), "weight: must be a number, not the text '3'"),
        (method(weight=[1, 2]), "weight: must be a number, not [1, 2]"),
        (method(weight=-1), "weight: must be greater than or equal to 0, not -1"),
        (method(weight=object()), "weight: must be text, a number, a list or a mapping"),
        (method(p=True), "methods[0].p: must be"),
        (method(bandwidths=[1, "2"]), "bandwidths[1]: must be a number, not the text '2'"),
        (method(p={"low": 1, "high": 2}), "p: cannot be tuned"),
        (method(blur={"low": 1, "high": 9}), "blur.high: outside what blur allows"),
        (method(blur={"low": 2, "high": 1}), "blur: low must be below high"),
        (method(blur={"low": 1}), "blur: the key 'high' is missing"),
        (method(blur={"low": 1, "hihg": 2}), "unknown key 'hihg'. The nearest is 'high'"),
        (method(blur={"low": True, "high": 2}), "blur.low: must be a number, not true"),
        (method(weight={"low": 0, "high": 1}), "weight.low: must be above 0 on a log scale"),
        ({"tasks": ["fair"]}, "spec.tasks[0]: must be a mapping"),
        ({"tasks": [{"task": "fair"}]}, "spec.tasks[0]: the key 'dataset' is missing"),
        ({"tasks": [fair(), fair(floor=0.9)]}, "tasks[1]: repeats the table at spec.tasks[0]"),
        (task(task="fiar"), "tasks[0].task: unknown task 'fiar'. The nearest is 'fair'"),
        (task(dataset=["census", "lons"]), "dataset[1]: unknown dataset 'lons'. The nearest is"),
        (task(dataset=["census", 3]), "dataset[1]: must be text, not 3"),
        (task(dataset=[]), "dataset: the list is empty"),
        (task(dataset={"file": "a.csv", "lable": "y"}), "'lable'. The nearest is 'label'"),
        (task(dataset={"label": "y"}), "dataset: the key 'file' is missing"),
        (task(dataset=[{"file": 3}]), "dataset[0].file: must be a path"),
        (task(dataset=[["census"]]), "dataset[0]: must be text"),
        (task(dataset={"file": "a.csv", "encoding": "zip"}), "encoding: must be a text encoding"),
        (task(dataset={"file": "a.csv", "separator": ";;"}), "separator: must be one character"),
        (task(site=[]), "site: the list is empty"),
        (task(sensitive=[]), "sensitive: the list is empty"),
        (
            task(site=["latent", "logits"]),
            "site[1]: unknown value 'logits'. The nearest is 'logit'",
        ),
        (task(site=["logit", "logit"]), "repeats the table"),
        (task(cuts=[1, 2.5]), "cuts[1]: must be a whole number, not 2.5"),
        (task(floor=[0.5, True]), "floor[1]: must be a number, not true"),
        (task(floor={"low": 0.1, "high": 0.2}), "floor: cannot be tuned"),
        (task(trian={}), "unknown key 'trian'. The nearest is 'train'"),
        (
            task(train={"step": 1}),
            "tasks[0].train.step: unknown key 'step'. The nearest is 'steps'",
        ),
        (task(train={"steps": 1}) | {"train": {"steps": 0}}, "spec.train.steps: must be greater"),
        ({"train": {"steps": [1, 2]}}, "spec.train.steps: must be a whole number"),
        ({"train": {"early_stopping": 1}}, "must be true or false, not 1"),
        ({"train": {"validation_fraction": {"low": 0.1, "high": 0.2}}}, "cannot be tuned"),
        ({"model": {"hidden": {"low": 1, "high": 2}}}, "spec.model.hidden: cannot be tuned"),
        ({"model": {1: 2}}, "spec.model: a key must be text, not 1"),
        ({"seeds": 10**9}, "spec.seeds: cells x (seeds + trials) makes more than 1,000,000 runs"),
        (
            task(floor=[*range(999)], scale=[*range(999)], train={"steps": [*range(1, 999)]}),
            "spec.tasks[0]: methods x tasks makes more than 10,000 cells",
        ),
    ],
)
def test_a_bad_spec_is_refused_with_its_place_and_cause(plan_dict, keys, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        plan_dict(**keys)


def test_a_dict_that_holds_itself_is_refused(plan_dict):
    model = {}
    model["hidden"] = model
    with pytest.raises(SpecError, match="more than 16 levels deep"):
        plan_dict(model=model)


def test_a_tasks_limit_on_epochs_lapses_once_steps_are_stated(plan_dict, registry, monkeypatch):
    def limit(**keys):
        return plan_dict(**keys).cells[0].table.train.values.max_epochs

    monkeypatch.setattr(registry.tasks["plain"].plugin, "defaults", {"train": {"max_epochs": 9}})
    assert limit() == 9
    assert limit(train={"steps": 500}) is None
    assert limit(train={"steps": 500, "max_epochs": 3}) == 3
    monkeypatch.setattr(registry.datasets["census"].plugin, "defaults", {"train": {"steps": 5}})
    assert limit() is None


def test_a_task_entry_runs_only_its_own_methods_and_any_that_are_added(plan_dict):
    tasks = [fair(methods=["wide"]), {"task": "plain", "dataset": "loans"}]
    methods = ["kernel", {"method": "kernel", "label": "wide", "weight": 3}]
    cells = plan_dict(["sampled"], methods=methods, tasks=tasks).cells
    assert [cell.label for cell in cells] == [
        *("erm", "wide", "sampled"),
        *("erm", "kernel", "wide", "sampled"),
    ]


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (["kernal"], r"tasks\[0\]\.methods\[0\].*has no 'kernal'.*kernel"),
        ([{"method": "kernel"}], "Options belong in the top-level `methods`"),
        (["erm"], "`kernel` has no effect, because the `methods` of every task leave it out"),
    ],
)
def test_a_task_entry_cannot_name_other_methods_or_leave_one_idle(plan_dict, own, cause):
    with pytest.raises(SpecError, match=cause):
        plan_dict(methods=["kernel"], tasks=[fair(methods=own)])
