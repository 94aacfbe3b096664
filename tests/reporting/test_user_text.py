"""Labels, group names and reasons stay text in every format."""

import html
import re
import shutil

import pytest
from markdown_it import MarkdownIt

from dmharness.reporting import document, markdown, testing
from dmharness.reporting.leaderboard import check, write

LABELS = [
    *("007", "0.850", "NA", "a|b", "two\nlines", r"$\frac{$", "_hidden_", "<b>x</b>", "[1](x)"),
    *("*", "50% & #1 ~^", "back\\", "`code`", "a---b", "&amp;", "Zoë 中文", "../../up"),
]


def as_html(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)


def shown(fragment):
    return html.unescape(re.sub("</?(span|strong)>", "", fragment))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    metrics = {"score": [0.1, 0.2, 0.4], "selection_score": 0, "sinkhorn": [1, 2, 3], "mmd": 0.1}
    runs = dict.fromkeys(["erm", *LABELS], metrics)
    table = testing.table(
        "../../$task_",
        {"score": "higher"},
        runs | {"bad": {"status": "skipped", "reason": " ".join(LABELS)}},
        runs,
        dataset="/etc/<x>",
        test_rows=dict.fromkeys(LABELS, 10),
    )
    folder = testing.store(tmp_path_factory.mktemp("text") / "a" / "b", table)
    write(folder)
    return folder


def test_labels_survive_markdown(folder):
    page = as_html((folder / "README.md").read_text(encoding="utf-8"))
    overview = page[: page.index("</table>")]
    labels = [shown(cell) for cell in re.findall("<tr>\n<td>(.*)</td>", overview)]
    assert labels == ["erm", *(label.replace("\n", " ") for label in LABELS), "bad"]
    assert not re.search('<(b|x|em|code)>|href="x"', page)
    assert check(folder) == []


def test_a_column_of_digits_is_not_reformatted():
    table = document.Table("t", "Caption", ["Method"], [["007"], ["0.850"], ["1e3"]])
    assert re.findall("<td>(.*)</td>", as_html(markdown.render([table]))) == ["007", "0.850", "1e3"]


@pytest.mark.parametrize(
    "text", ["- a", "+ a", "1. a", "2) a", "# a", "> a", "---", "    a", "0.5 a"]
)
def test_text_cannot_open_a_block(text):
    assert shown(as_html(markdown.render([document.Paragraph(text)]))) == f"<p>{text.strip()}</p>\n"


def test_names_never_choose_a_path(folder):
    written = [path for path in folder.parent.parent.rglob("*") if path.is_file()]
    assert {path.parent for path in written} == {folder, folder / "figures", folder / "tables"}
    names = ["a b", "a-b", "A-b", "a/b", "..", "", "中", "文", "x" * 300, "x" * 301]
    stems = set(map(document.file_stem, names))
    assert len(stems) == len(names)
    assert all(re.fullmatch("[a-z0-9][a-z0-9-]{0,99}", stem) for stem in stems)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_every_table_compiles(folder, tmp_path, packages):
    sources = [path.read_text(encoding="ascii") for path in folder.glob("tables/*.tex")]
    assert len(sources) == 3
    testing.compile_latex(sources, tmp_path, packages)
