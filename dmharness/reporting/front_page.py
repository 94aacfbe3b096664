"""The leaderboard's README.md, its page for each task, and the excerpts for a project's README."""

from collections.abc import Mapping, Sequence

from dmharness import records
from dmharness.records import DatasetRecord, Manifest
from dmharness.reporting import ranks_section, tables
from dmharness.reporting.answer import answer, in_brief
from dmharness.reporting.document import (
    Block,
    Bullets,
    Figure,
    Folded,
    Heading,
    Link,
    Page,
    Paragraph,
    Table,
    Text,
    file_stem,
)
from dmharness.reporting.overview import WIDEST, overviews
from dmharness.reporting.standings import Standings, by_task
from dmharness.reporting.wording import capitalised, counted, listed, sentence

RANKS, OVERVIEW = "Average ranks", "Overview"
METHOD = (
    "Hyperparameters and answers come from validation data alone. If the plain model (no matching) "
    "meets the task's requirement, a method is recommended only if its validation gain passes a "
    "paired t test over seeds at 5%, with Holm's correction across the methods. If the plain model "
    "misses it, the best method that meets it is recommended.",
    "Ranks come from the test split. Rows share a rank if paired t tests over seeds (5%, Holm's "
    "correction within the table) tell no two of them apart. With few seeds that is weak evidence "
    "of a tie.",
    "The intervals in tables and figures cover what a seed varies. Those of an answer add the "
    "sampling error of the test set, where it is known. All seeds use the hyperparameters of one "
    "search, so the luck of that search is in neither.",
    "Training time is one run's share of the stack of runs that it trained in, without tuning.",
)


def pages(manifest: Manifest, board: Sequence[Standings], others: Sequence[Page]) -> list[Page]:
    """The front page, then the rest. With many tables, each task has a page of its own."""
    answers = Bullets([answer(standings) for standings in board])
    blocks: list[Block] = [answers]
    sections: list[Block] = []
    if len(board) > WIDEST:
        blocks = [in_brief(board), Folded("The answers in full, with their caveats", [answers])]
        others = [*(_task_page(task, own) for task, own in by_task(board).items()), *others]
    else:
        sections = [block for standings in board for block in _section(standings)]
    if others:
        links = [span for p in others for span in ("; ", Link(p.title, f"{file_stem(p.name)}.md"))]
        blocks.append(Paragraph(("See also: ", *links[1:], ".")))
    if ranks := ranks_section.blocks(board):
        blocks += [Heading(RANKS), *ranks]
    if board:
        blocks += [Heading(OVERVIEW), *overviews(board), *sections]
    blocks += [Heading("How to read this page"), Bullets(METHOD), *_provenance(manifest)]
    return [Page("README", f"Leaderboard: {manifest.name}", blocks), *others]


def excerpts(front: Page) -> dict[str, list[Block]]:
    """By the word that asks for it in a README's marker."""
    shown: dict[str, list[Block]] = {OVERVIEW: [], RANKS: []}
    figures, section = [], ""
    for block in front.blocks:
        if isinstance(block, Heading):
            section = block.text
        elif isinstance(block, Table) and section in shown:
            shown[section].append(block)
        elif isinstance(block, Figure):
            figures.append(Figure(block.name, f"{section}: {block.caption}", block.panels))
    whole = Link("The whole leaderboard", "README.md")
    ranks = shown[RANKS] or [Paragraph("No task has two datasets, so there are no average ranks.")]
    return {
        "": [*shown[OVERVIEW], *figures[:1], Paragraph((whole, " has the intervals."))],
        "ranks": [*ranks, Paragraph((whole, " has every table."))],
    }


def _task_page(task: str, board: Sequence[Standings]) -> Page:
    blocks: list[Block] = [Paragraph(("Part of ", Link("the leaderboard", "README.md"), "."))]
    for standings in board:
        heading, *rest = _section(standings)
        blocks += [heading, Paragraph(answer(standings)), *rest]
    return Page(f"task-{task}", f"{capitalised(task)} in full", blocks)


def _section(standings: Standings) -> list[Block]:
    title, report = standings.title, standings.report
    blocks: list[Block] = [Heading(capitalised(title)), tables.results(standings)]
    blocks += filter(None, report.figures())
    if detail := [b for b in (tables.intrinsic(standings), report.divergence_figure()) if b]:
        blocks.append(Folded("How well the distributions match", detail))
    return blocks


def _provenance(manifest: Manifest) -> list[Block]:
    tuning = (
        f"a budget of {counted(manifest.trials, 'tuning trial')}"
        if manifest.trials
        else "no tuning"
    )
    run: Text = (
        f"Each cell had {tuning} and {counted(manifest.seeds, 'seed')}, on {manifest.device} in "
        f"{manifest.precision}. Every number here derives from ",
        Link(records.RESULTS_FILE, records.RESULTS_FILE),
        " and ",
        Link(records.TRIALS_FILE, records.TRIALS_FILE),
        "; ",
        Link(records.MANIFEST_FILE, records.MANIFEST_FILE),
        " has the spec, the chosen hyperparameters and full digests.",
    )
    datasets = [_about(name, dataset) for name, dataset in manifest.datasets.items()]
    datasets += [
        sentence(f"Also left out of {table.name}: {_with_reasons(table.left_out)}")
        for table in manifest.tables
        if table.left_out
    ]
    versions = ", ".join(f"{name} {version}" for name, version in manifest.packages.items())
    software = [sentence(f"Software: {versions}")] if versions else []
    return [Heading("Data and provenance"), Paragraph(run), Bullets([*datasets, *software])]


def _about(name: str, dataset: DatasetRecord) -> str:
    copies: dict[str, list[str]] = {}
    for file in dataset.files:
        copies.setdefault(file.description, []).append(f"{file.path} ({file.sha256[:8]})")
    used = [f"{', '.join(files)}: {description}" for description, files in copies.items()]
    credit = f"{name}: {dataset.credit or 'no credit was given'}"
    left_out = [f"Columns left out: {_with_reasons(dataset.left_out)}"] if dataset.left_out else []
    return " ".join(map(sentence, [credit, *used, *left_out, *dataset.notes]))


def _with_reasons(left_out: Mapping[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for column, reason in left_out.items():
        by_reason.setdefault(reason.rstrip(". "), []).append(f"'{column}'")
    return "; ".join(f"{listed(columns)} ({reason})" for reason, columns in by_reason.items())
