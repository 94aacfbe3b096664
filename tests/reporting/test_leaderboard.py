import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

from dmharness.errors import PluginError, UserError
from dmharness.records import DatasetRecord, FileRecord
from dmharness.reporting import testing
from dmharness.reporting.leaderboard import check, write

RUNS = {
    "erm": {"accuracy": [0.70, 0.71, 0.72], "selection_score": 0.7, "train_seconds": 1.0},
    "new": {"accuracy": [0.80, 0.82, 0.81], "selection_score": 0.8, "train_seconds": 2.5},
}
OPENING, CLOSING = "<!-- leaderboard: boards/toy -->", "<!-- /leaderboard -->"


def store(folder, runs=RUNS, dataset="toy", **manifest):
    table = testing.table("sorting", {"accuracy": "higher"}, runs, dataset=dataset)
    return testing.store(folder, table, **manifest)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), encoding="utf-8")


@pytest.fixture
def folder(tmp_path, no_drawing):
    folder = store(tmp_path / "boards" / "toy")
    write(folder)
    return folder


def test_a_task_without_a_report_section_gets_a_whole_page(tmp_path, no_drawing):
    copy = FileRecord(path="toy.csv", sha256="ab" * 32, description="a rebuilt copy")
    dataset = DatasetRecord(credit="Ada (1843)", fingerprint="0", files=[copy])
    assert write(store(tmp_path, datasets={"toy": dataset})) == [
        "For sorting on toy, use new.\n"
        "  Its runs average accuracy 0.8100 ± 0.0364 on the test split (95% intervals).\n"
        "  Against the plain model (erm) it gains 0.1000 ± 0.0538 in accuracy."
    ]
    page = (tmp_path / "README.md").read_text(encoding="utf-8").replace("\N{NO-BREAK SPACE}", " ")
    for text in (
        "| 1 | **new** | 0.8100 ± 0.0364 | 2.5 |",
        "500 test rows (a 400 and b 100)",
        "Selection rule: the best validation score.",
        "toy: Ada (1843). toy.csv (abababab): a rebuilt copy.",
    ):
        assert text in page
    assert not (tmp_path / "paper.md").exists()
    assert check(tmp_path) == []


def test_rendering_is_repeatable_whatever_the_matplotlib_settings(tmp_path):
    write(store(tmp_path / "a"))
    with matplotlib.rc_context({"savefig.facecolor": "black", "font.size": 20}):
        write(store(tmp_path / "b"))
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert check(tmp_path / "a") == []
    image = matplotlib.image.imread(tmp_path / "b/figures/sorting-toy-means.png")
    assert image[0, 0].tolist() == [1, 1, 1, 1]


def test_other_pixels_and_line_endings_are_not_stale(folder):
    image, page = folder / "figures/sorting-toy-means.png", folder / "README.md"
    image.write_bytes(b"other pixels" + image.read_bytes())
    page.write_bytes(page.read_bytes().replace(b"\n", b"\r\n"))
    assert check(folder) == []


def test_changed_results_make_page_table_and_figure_stale_until_rewritten(folder):
    edit(folder / "results.csv", "0.82", "0.83")
    before = contents(folder)
    problems = " ".join(check(folder))
    assert contents(folder) == before
    for name in ("README.md", "sorting-toy.tex", "means.png", "means.pdf"):
        assert f"{name} is stale" in problems
    write(folder)
    assert check(folder) == []


@pytest.mark.parametrize(
    "name", ["README.md", "standings.csv", "tables/overview.tex", "figures/sorting-toy-means.pdf"]
)
def test_a_file_cut_short_or_deleted_is_reported(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-3])
    assert check(folder) == [f"{path} is stale"]
    path.unlink()
    assert check(folder) == [f"{path} is absent"]


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        ({"status": "failed", "reason": "NaN\nloss"}, "failed: 0 of 3 seeds finished; NaN loss"),
        ({"status": "missing"}, "missing: it has not been run"),
        ({"accuracy": [0.8, 0.9]}, "incomplete: 2 of 3 seeds finished"),
        ({"status": "skipped", "reason": "needs a posterior"}, None),
    ],
)
def test_unfinished_cells_are_problems_on_a_fresh_page(folder, run, problem):
    write(store(folder, RUNS | {"new": run}))
    assert check(folder) == ([f"sorting-toy/new is {problem}"] if problem else [])


def test_a_table_with_no_results_at_all_still_renders(folder):
    sentences = write(store(folder, {"erm": {"status": "missing"}}))
    assert "there is no result to recommend from" in sentences[0]


def test_only_outdated_generated_files_are_removed(folder):
    shutil.copy(folder / "tables/sorting-toy.tex", folder / "tables/my-copy.tex")
    (folder / "notes.md").write_text("mine")
    store(folder, dataset="other")
    assert any("sorting-toy.tex is stale" in problem for problem in check(folder))
    write(folder)
    names = {path.name for path in contents(folder)}
    assert {"my-copy.tex", "notes.md", "sorting-other.tex"} <= names
    assert not any(name.startswith("sorting-toy") for name in names)


def test_standings_have_a_line_for_each_cell(folder):
    runs = RUNS | {
        ("=trees", "rival"): RUNS["new"] | {"accuracy": [0.9, 0.91, 0.92], "listed": False},
        "unsuited": {"status": "skipped"},
        ("floor", "reference"): {"accuracy": 0.5},
    }
    write(store(folder, runs))
    header, *lines = csv.reader((folder / "standings.csv").read_text().splitlines())
    assert header == ["table", "method", "role", "place", "score", "low", "high"]
    assert [line[:5] for line in lines] == [
        ["sorting-toy", "'=trees", "rival", "1", "0.91"],
        ["sorting-toy", "new", "method", "2", "0.81"],
        ["sorting-toy", "erm", "baseline", "3", "0.71"],
        ["sorting-toy", "unsuited", "method", "", ""],
    ]
    assert list(map(float, lines[1][5:])) == pytest.approx([0.81 - 0.0364, 0.81 + 0.0364], abs=1e-4)


def test_edited_standings_are_stale_and_a_users_own_are_kept(folder):
    path = folder / "standings.csv"
    right = path.read_bytes()
    edit(path, "new,method,1", "new,method,2")
    assert check(folder) == [f"{path} is stale"]
    assert len(write(folder)) == 1
    path.write_text("team,points\nours,3\n")
    assert "is kept as standings.csv.~1~" in write(folder)[-1]
    assert (folder / "standings.csv.~1~").read_text() == "team,points\nours,3\n"
    assert path.read_bytes() == right


@pytest.mark.parametrize("text", ["{", "[1]", '{"accuracy": [1, 2]}', '{"accuracy": "x"}'])
def test_a_damaged_jackknife_is_named(tmp_path, text):
    store(tmp_path, RUNS | {"new": RUNS["new"] | {"jackknife": text}})
    with pytest.raises(UserError, match=r"results\.csv is damaged: 'jackknife' of new"):
        check(tmp_path)


def test_a_readme_of_the_users_is_kept(folder):
    (folder / "README.md").write_text("my project")
    assert "is kept as README.md.~1~" in write(folder)[-1]
    assert (folder / "README.md.~1~").read_text() == "my project"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_excerpt_in_a_parent_readme(folder, tmp_path, newline):
    readme = tmp_path / "README.md"
    other = f"<!-- leaderboard: boards/other -->\nuntouched\n{CLOSING}\n"
    head, tail = f"# Caf\xe9\n{other}{OPENING}\n", f"{CLOSING}\nThe end"
    head, tail = (text.replace("\n", newline).encode("latin-1") for text in (head, tail))
    readme.write_bytes(head + tail)
    assert check(folder) == [f"{readme} has a stale excerpt of {folder}"]
    write(folder)
    text = readme.read_bytes()
    assert text.startswith(head)
    assert text.endswith(tail)
    assert b"| new | **0.8100 (1)** |" in text
    assert b"](boards/toy/figures/sorting-toy-means.png)" in text
    assert check(folder) == []
    readme.write_bytes(text.replace(b"0.8100", b"0.9100"))
    assert len(check(folder)) == 1


@pytest.mark.parametrize(
    ("root", "filled"), [(".", True), ("boards", False), ("boards/toy", False)]
)
def test_no_readme_above_the_repository_is_touched(folder, tmp_path, root, filled):
    (tmp_path / root / ".git").touch()
    (tmp_path / "README.md").write_text(f"{OPENING}\n{CLOSING}\n")
    write(folder)
    assert ("| new |" in (tmp_path / "README.md").read_text(encoding="utf-8")) == filled


def test_an_unclosed_excerpt_does_not_swallow_the_readme(folder, tmp_path):
    text = f"{OPENING}\nprose\n<!-- leaderboard: boards/other -->\n{CLOSING}\n"
    (tmp_path / "README.md").write_text(text)
    with pytest.raises(UserError, match="has no <!-- /leaderboard --> line"):
        write(folder)
    assert (tmp_path / "README.md").read_text() == text


@pytest.mark.parametrize("action", [write, check])
@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("manifest.json", '"format":2', '"format":99,"more":1', "format, 99.*Upgrade"),
        ("manifest.json", '"seeds":3', '"seeds":"many"', "manifest.json is damaged: seeds"),
        ("manifest.json", '"seeds":3', '"seeds":0', "manifest.json is damaged: seeds"),
        ("manifest.json", '"a":400', '"a":-400', "damaged: tables.0.test_rows.a"),
        ("manifest.json", '"name":"sorting-toy"', '"name":"x"', "tables in manifest.json: x"),
        ("results.csv", "new,1,", "new,,", "column 'seed' must hold a whole number"),
        ("manifest.json", "{", "", "manifest.json is damaged"),
        ("results.csv", "0.82", "high", "column 'accuracy'.*'high'"),
        ("results.csv", ",0.82,", ",", "row 5 has"),
        ("results.csv", "new,1,", "new,0,", "two rows for one seed"),
        ("results.csv", "sorting-toy,", "other,", "table 'other'"),
        ("results.csv", ",ok,", ",fine,", "status 'fine'"),
        ("trials.csv", "status", "state", "trials.csv is damaged: it has no column 'status'"),
    ],
)
def test_damaged_files_are_named(tmp_path, action, name, old, new, message):
    edit(store(tmp_path) / name, old, new)
    with pytest.raises(UserError, match=message):
        action(tmp_path)


@pytest.mark.parametrize("name", ["manifest.json", "results.csv", "trials.csv"])
def test_empty_binary_and_absent_files_are_named(tmp_path, name):
    for content in (b"", b"\xff\xfe\x00"):
        (store(tmp_path) / name).write_bytes(content)
        with pytest.raises(UserError, match=f"{name} is damaged"):
            write(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(UserError, match=f"{name} does not exist"):
        write(tmp_path)


CAUTIOUS = """
from dmharness import hookimpl
from dmharness.reporting.contract import TaskReport

class Cautious(TaskReport):
    task = "sorting"

    def caveat(self, row):
        return "Mind the gap."

@hookimpl
def dmharness_task_reports():
    return [Cautious]
"""


def test_a_broken_report_plugin_is_named_and_the_others_work(folder, install_report):
    install_report("good", CAUTIOUS)
    install_report("misspelt", CAUTIOUS.replace("task_reports", "task_report"))
    install_report("unloadable", "import nothing_of_this_name")
    answer, *warnings = write(folder)
    assert answer.endswith("Mind the gap.")
    assert ["misspelt" in warnings[0], "unloadable" in warnings[1]] == [True, True]


def test_two_sections_for_one_task_are_refused(folder, install_report):
    install_report("a", CAUTIOUS)
    install_report("b", CAUTIOUS)
    with pytest.raises(PluginError, match="'sorting' has a report section in both"):
        write(folder)


@pytest.mark.slow
def test_torch_is_never_imported(tmp_path):
    script = (
        "import json, pathlib, sys; from dmharness.reporting import leaderboard, sections;"
        "leaderboard.write(pathlib.Path(sys.argv[1])); found = sections.at_hand();"
        "print(json.dumps(['torch' in sys.modules, sorted(found.provided), found.warnings]))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, store(tmp_path)])
    assert json.loads(output) == [
        False,
        ["adaptation", "calibration", "fairness", "generalisation"],
        [],
    ]


def test_results_stored_in_format_1_still_open(tmp_path, no_drawing):
    (answer,) = write(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "copy"))
    assert answer.startswith("For fairness on adult (logit), use mmd")
    assert "Its runs average accuracy" in answer
    page = (tmp_path / "copy/README.md").read_text(encoding="utf-8")
    assert "their places rest on the seeds alone" in page
    assert "averages the folds" not in page
    assert check(tmp_path / "copy") == []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table["options"].pop("min_dp_ratio"), "'min_dp_ratio' of table .* absent"),
        (lambda table: table["options"].update(min_dp_ratio="high"), "'min_dp_ratio' .* number"),
        (lambda table: table["options"].update(max_gap=0.1, criterion="odd"), "'criterion' of"),
        (
            lambda table: table["columns"].pop(0),
            "first column of table .* must score the decisions",
        ),
    ],
)
def test_what_a_report_misses_in_an_edited_manifest_is_named(tmp_path, edit, message):
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "edited")
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest["tables"][0])
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=f"manifest.json.*{message}"):
        check(folder)


def test_an_exception_in_a_report_becomes_a_message(folder, install_report):
    install_report("own", CAUTIOUS.replace('"Mind the gap."', 'self.table.record.options["bound"]'))
    with pytest.raises(PluginError, match=r"Cautious failed with KeyError: 'bound' \(.*line \d+"):
        write(folder)
