"""The manual's examples run, and what it states of the code is true."""

import re
from pathlib import Path

import pytest

import dmharness
from dmharness.contracts.options import declared_ranges

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize("source", examples("plugins.md"), ids=["function", "class"])
def test_each_example_method_trains_on_every_task(source, toys, tmp_path, monkeypatch):
    monkeypatch.setattr("dmharness.reporting.leaderboard.write", lambda folder: [])
    (tmp_path / "mine.py").write_text(source)
    tasks = [
        {"task": ["fairness", "calibration"], "dataset": "toy"},
        {"task": "adaptation", "dataset": "shifted"},
    ]
    spec = {"methods": ["erm"], "tasks": tasks, "seeds": 1, "trials": 0, "train": {"steps": 40}}
    results = dmharness.run(spec, tmp_path / "out", add=[*toys, tmp_path / "mine.py"], jobs=1)
    nll = results.pivot_table("nll", "task", "role")
    assert len(nll) == 3
    assert (abs(nll["method"] - nll["baseline"]) > 1e-5).all()


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples("running.md")[0], names)
    assert "dp_ratio" in capsys.readouterr().out
    ratios = names["results"].groupby("method")["dp_ratio"].mean()
    assert ratios["mmd"] > 2 * ratios["erm"]


@pytest.mark.parametrize("name", ["mmd", "sinkhorn", "adversarial", "vaub"])
def test_the_options_of_each_method_are_as_documented(installed, name):
    section = (ROOT / "docs/methods.md").read_text().split(f"## `{name}`")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|(.*)\|$", section, re.M)
    options = installed.methods[name].plugin.Options
    ranges = {key: [search.low, search.high] for key, search in declared_ranges(options).items()}

    def numbers(text):
        return [float(number) for number in re.findall(r"[\d.]+", text)]

    assert {key: numbers(default) for key, default, _ in rows} == {
        key: numbers(str(value)) for key, value in options().model_dump(exclude={"delta"}).items()
    }
    assert {key: numbers(span) for key, _, span in rows if span.strip()} == ranges


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
