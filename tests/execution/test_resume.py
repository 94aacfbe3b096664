import subprocess
import sys

import pandas as pd
import pytest

import dmharness
from dmharness.errors import PluginError
from dmharness.execution import workers

PLUGIN = """
    import dmharness
    from own_constants import power

    @dmharness.divergence
    def gap(x, y):
        return (x.mean(0) - y.mean(0)).abs().pow(power()).sum()
"""


@pytest.fixture
def trained(monkeypatch):
    """The method of each stack that is trained. It is emptied by reading it."""
    labels, run_stack = [], workers.run_stack

    def spy(stack, *rest):
        labels.append(stack.cell.label)
        return run_stack(stack, *rest)

    def read():
        seen, labels[:] = list(labels), []
        return seen

    monkeypatch.setattr(workers, "run_stack", spy)
    return read


def test_an_interrupted_run_goes_on_to_the_same_results(run, spec, untimed, monkeypatch, tmp_path):
    spec |= {"trials": 10, "seeds": 6}
    whole, stacks, run_stack = run(spec, "whole"), [], workers.run_stack

    def interrupt_the_fourth(stack, *rest):
        stacks.append(stack)
        if len(stacks) == 4:
            raise KeyboardInterrupt
        return run_stack(stack, *rest)

    monkeypatch.setattr(workers, "run_stack", interrupt_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        run(spec)
    pd.testing.assert_frame_equal(untimed(run(spec)), untimed(whole), check_exact=True)
    assert len(stacks) == 8 + 1
    trials = [untimed(pd.read_csv(tmp_path / name / "trials.csv")) for name in ("out", "whole")]
    pd.testing.assert_frame_equal(*trials, check_exact=True)


def test_only_what_is_new_or_changed_is_trained(run, spec, trained):
    first = run(spec)
    assert trained() == ["erm", "mmd"] * 2
    pd.testing.assert_frame_equal(run(spec), first)
    assert trained() == []
    run(spec | {"methods": ["sinkhorn", "mmd"]})
    assert trained() == ["sinkhorn"] * 2
    run(spec | {"model": {"latent": 3}})
    assert trained() == ["erm", "mmd"] * 2


def test_changed_data_is_trained_again(spec, toys, trained, tmp_path):
    class Edited(toys[0]):
        def load(self, paths):
            data = super().load(paths)
            data.source.train.features.loc[5, "skill"] += 1
            return data

    for dataset in (toys[0], Edited):
        dmharness.run(spec | {"trials": 0}, tmp_path, add=dataset, jobs=1)
        assert trained() == ["erm", "mmd"]


def test_a_change_in_a_module_that_a_plugin_imports_is_seen(
    run, spec, write, trained, monkeypatch, tmp_path
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    plugin = write("mine.py", PLUGIN)
    for power, expected in ((2, ["erm", "mmd", "gap"]), (2, []), (1, ["gap"])):
        write("own_constants.py", f"def power(): return {power}")
        monkeypatch.delitem(sys.modules, "own_constants", raising=False)
        run(spec | {"trials": 0}, add=[plugin])
        assert trained() == expected


def test_a_module_edited_but_not_reloaded_is_refused(run, spec, write, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_constants", raising=False)
    write("own_constants.py", "def power(): return 2")
    run(spec | {"trials": 0}, add=[write("mine.py", PLUGIN)])
    write("own_constants.py", "def power(): return 1")
    with pytest.raises(PluginError, match="Reload the module own_constants"):
        run(spec | {"trials": 0}, add=[tmp_path / "mine.py"])


NOTEBOOK = """
import sys, torch, dmharness, helper
from dmharness.contracts.method import PairwiseMethod
from dmharness.execution.provenance import Code

SCALE = torch.tensor(float(sys.argv[1]))

@dmharness.divergence
def plain(x, y):
    return helper.gap(x, y)

class Scaled(PairwiseMethod):
    class Options(PairwiseMethod.Options):
        power: int = 2

    def __init__(self, options, setup):
        super().__init__(options, setup)

    def between(self, first, second):
        return SCALE * (first.points.mean() - second.points.mean())

print(Code([]).digest(plain.method), Code([]).digest(Scaled))
"""


def test_a_notebooks_definitions_keep_their_digest_until_they_change(write, tmp_path):
    def digests(scale, helper):
        write("helper.py", f"def gap(x, y): return {helper}")
        command = [sys.executable, "-B", "-c", NOTEBOOK, scale]
        return subprocess.check_output(command, cwd=tmp_path).split()

    first = digests("1", "x - y")
    assert digests("1", "x - y") == first
    assert not set(digests("2", "y - x")) & set(first)


def test_a_change_in_a_closure_is_seen(run, spec, trained):
    def gap_to_the(power):
        @dmharness.divergence
        def gap(x, y):
            return (x.mean(0) - y.mean(0)).abs().pow(power).sum()

        return gap

    for power, expected in ((2, ["erm", "mmd", "gap"]), (2, []), (1, ["gap"])):
        run(spec | {"trials": 0}, add=[gap_to_the(power)])
        assert trained() == expected


def test_a_failure_is_tried_again(run, spec, trained, tmp_path):
    flag = tmp_path / "mended"

    @dmharness.divergence
    def flaky(x, y):
        return float(flag.read_text()) * (x.mean() - y.mean())

    assert "failed" in set(run(spec, add=[flaky])["status"])
    trained()
    flag.write_text("1")
    assert "failed" not in set(run(spec, add=[flaky])["status"])
    assert trained() == ["flaky"] * 2


def test_a_torn_record_is_reported_and_trained_again(run, spec, trained, tmp_path, untimed, capsys):
    first = run(spec)
    trained()
    record = min((tmp_path / "out/runs").glob("*.json"))
    record.write_bytes(record.read_bytes()[:100])
    pd.testing.assert_frame_equal(untimed(run(spec)), untimed(first))
    assert len(trained()) == 1
    assert f"{record} is damaged" in capsys.readouterr().err


def test_only_keeps_earlier_rows_unless_their_settings_changed(run, spec, trained, tmp_path):
    spec["tasks"] += [{"task": "adaptation", "dataset": "shifted"}]
    first = run(spec)
    stored = {path: path.read_bytes() for path in (tmp_path / "out").glob("*.*")}
    trained()
    run(spec, only="fairness")
    assert {path: path.read_bytes() for path in stored} == stored

    spec["methods"] = [{"method": "mmd", "weight": 2}, "vaub"]
    results = run(spec, only="fair*/mmd")
    assert trained() == ["mmd"] * 2
    kept = results.query("task == 'adaptation'").reset_index(drop=True)
    expected = first.query("task == 'adaptation' and method != 'mmd'").reset_index(drop=True)
    pd.testing.assert_frame_equal(kept, expected)
