"""Render a folder of stored results as a leaderboard, or check that it is up to date."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dmharness.disk import write_atomically
from dmharness.errors import UserError
from dmharness.records import MANIFEST_FILE, RESULTS_FILE, TRIALS_FILE, DatasetRecord, Manifest
from dmharness.reporting import across, document as doc, files, results, sections, tables
from dmharness.reporting.answer import Lines, answer, as_paragraph, in_brief
from dmharness.reporting.document import Block, Bullets, Heading, Link, Page, Paragraph, sentence
from dmharness.reporting.pooling import Pooled, pooled
from dmharness.reporting.sheets import Line
from dmharness.reporting.standings import Standings, by_task
from dmharness.text import counted, one_line

CHOICES = (
    "Hyperparameters and answers come from validation rows alone. A requirement is met if it holds "
    "on fresh rows with 90% confidence. If the plain model (no matching) may meet it too, another "
    "row is recommended only if its gain is significant at 5%, with Holm's correction."
)
PLACES = (
    "Places come from the test split. A row's place is one plus the number of rows that are "
    "significantly better, by paired tests at 5% with Holm's correction within the table. Rows "
    "that share a place could not be told apart, which does not prove them equal, and a noisy row "
    "can have a better place than a row with a better mean."
)
CROSS_FITTED = (
    "The seeds hold out different folds of the training rows. A table gives the mean of single "
    "runs. An answer describes the saved model, which averages the folds' models and so is often a "
    "little better."
)
SINGLE_RUNS = (
    "These results hold no metrics of a saved model, so the answers give the mean of single runs, "
    "as the tables do."
)
BARS = "Bars in figures cover the seeds alone."
TIMES = (
    "Several runs train together as a stack. Training time is one run's share of the stack's time, "
    "without tuning."
)


def write(folder: Path) -> list[str]:
    """Bring every page, table and figure up to date. Returns the answers, and any notices."""
    with _explaining_errors():
        plan = _Plan(folder)
        moved = files.save(folder, plan.stale)
        for path in plan.left_over:
            path.unlink()
        for readme, content in plan.readmes.items():
            write_atomically(readme.resolve(), content)
    return [*map(_for_a_terminal, plan.answers.values()), *moved, *plan.warnings]


def summary(lines: Sequence[str], folder: Path) -> str:
    """Return what a command prints when it has written a leaderboard."""
    return "\n".join([*lines, f"Leaderboard: {folder / 'README.md'}"])


def _for_a_terminal(lines: Lines) -> str:
    return "\n  ".join(map(doc.plain, lines))


def check(folder: Path) -> list[str]:
    """Return a sentence for each file that `write` would change, and for each unfinished cell."""
    with _explaining_errors():
        plan = _Plan(folder)
    paths = [folder / file.path for file in plan.stale]
    problems = [f"{path} is {'stale' if path.exists() else 'absent'}" for path in paths]
    problems += [f"{path} is stale: these results no longer have it" for path in plan.left_over]
    problems += [f"{readme} has a stale excerpt of {folder}" for readme in plan.readmes]
    # A broken plugin matters here only as the likely cause of a difference.
    problems += plan.warnings if problems else []
    return problems + [
        one_line(f"{standings.table.record.name}/{row.label} is {row.status}: {row.reason}")
        for standings in plan.answers
        for row in standings.table.rows
        if row.status not in ("ok", "skipped")
    ]


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        with sections.naming_failed_reports():
            yield
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read or written: {error.strerror}.") from None


class _Plan:
    """What `write` would change in a folder."""

    def __init__(self, folder: Path) -> None:
        manifest, stored = results.load(folder)
        reports = sections.at_hand()
        board = reports.board(stored)
        self.warnings = reports.warnings
        self.answers = {standings: answer(standings) for standings in board}
        paragraphs = {standings: as_paragraph(each) for standings, each in self.answers.items()}
        from_plugins = [page for make in reports.pages if (page := make(board))]
        wholes = pooled(board)
        front, *others = _pages(manifest, paragraphs, wholes, from_plugins)
        lines = _standings([*board, *(whole.mean for whole in wholes)])
        expected = [*files.expected(front, others), files.standings_sheet(lines)]
        self.stale = [file for file in expected if not file.is_current(folder)]
        self.left_over = files.left_over(folder, expected)
        self.readmes = files.stale_readmes(folder, _excerpts(front))


def _standings(board: Sequence[Standings]) -> Iterator[Line]:
    """Yield a line for each cell. One that is not ranked has no place and no score."""
    for standings in board:
        rows = [row for row in standings.table.rows if row.competes]
        for row in dict.fromkeys([*standings.places, *rows]):
            line: Line = {"table": standings.table.record.name, "method": row.method}
            if row in standings.places:
                score = standings.score(row, standings.report.tier(row).column)
                # The last digits of an interval differ between processors.
                found = (float(f"{value:.6g}") for value in (score.value, *score.interval()))
                line |= dict(zip(("score", "low", "high"), found, strict=True))
                line["place"] = standings.places[row]
            yield line | {"role": row.role}


def _pages(
    manifest: Manifest,
    answers: Mapping[Standings, doc.Text],
    wholes: Sequence[Pooled],
    others: list[Page],
) -> list[Page]:
    """Return the front page, then the rest. With many tables, each task has a page of its own."""
    board = list(answers)
    blocks: list[Block] = [Bullets(list(answers.values()))]
    in_full: list[Block] = []
    if len(board) > tables.WIDEST:
        blocks = [in_brief(board), doc.Folded("The answers in full, with their caveats", blocks)]
        others = [
            *(_task_page(task, own, answers) for task, own in by_task(board).items()),
            *others,
        ]
    else:
        in_full = [block for standings in board for block in _section(standings)]
    if others:
        links = [s for p in others for s in ("; ", Link(p.title, f"{doc.file_stem(p.name)}.md"))]
        blocks.append(Paragraph(("See also: ", *links[1:], ".")))
    if summaries := [*across.gaps(board), *across.average_ranks(board)]:
        blocks += [Heading("Across tables"), *summaries]
    if board:
        singles = [standings for standings in board if not standings.table.record.part]
        overviews = [*tables.overviews(singles), *map(tables.of_parts, wholes)]
        blocks += [Heading("Overview"), *overviews, *in_full]
    has_saved = any(row.saved for standings in board for row in standings.table.rows)
    guide = CHOICES, PLACES, CROSS_FITTED if has_saved else SINGLE_RUNS, BARS, TIMES
    blocks += [Heading("How to read this page"), Bullets(guide), *_provenance(manifest)]
    return [Page("README", f"Leaderboard: {manifest.name}", blocks), *others]


def _task_page(task: str, board: list[Standings], answers: Mapping[Standings, doc.Text]) -> Page:
    blocks: list[Block] = [Paragraph(("Part of ", Link("the leaderboard", "README.md"), "."))]
    for standings in board:
        blocks += _section(standings, Paragraph(answers[standings]))
    return Page(f"task-{task}", f"{doc.capitalised(task)} in full", blocks)


def _section(standings: Standings, *opening: Block) -> list[Block]:
    report = standings.report
    blocks = [Heading(doc.capitalised(standings.title)), *opening, tables.results(standings)]
    blocks += filter(None, report.figures())
    if detail := [b for b in (tables.intrinsic(standings), report.divergence_figure()) if b]:
        blocks.append(doc.Folded("How well the distributions match", detail))
    return blocks


def _excerpts(front: Page) -> dict[str, list[Block]]:
    """Pick the blocks that a project's README can quote, by the word in its marker."""
    shown: dict[str, list[Block]] = {"Overview": [], "Across tables": []}
    figures, section = [], ""
    for block in front.blocks:
        if isinstance(block, Heading):
            section = block.text
        elif isinstance(block, doc.Table) and section in shown:
            shown[section].append(block)
        elif isinstance(block, doc.Figure):
            figures.append(replace(block, caption=f"{section}: {block.caption}"))
    whole = Link("The whole leaderboard", "README.md")
    no_ranks = Paragraph("No task has two datasets, so there are no average ranks.")
    return {
        "": [*shown["Overview"], *figures[:1], Paragraph((whole, " has the intervals."))],
        "ranks": [*(shown["Across tables"] or [no_ranks]), Paragraph((whole, " has every table."))],
    }


def _provenance(manifest: Manifest) -> list[Block]:
    budget = f"a budget of {counted(manifest.trials, 'tuning trial')}"
    runs, trials, rest = (Link(name, name) for name in (RESULTS_FILE, TRIALS_FILE, MANIFEST_FILE))
    setting = (
        f"Each cell had {budget if manifest.trials else 'no tuning'} and "
        f"{counted(manifest.seeds, 'seed')}, on {manifest.device} in {manifest.precision}. "
    )
    sources = "Every number here derives from ", runs, " and ", trials, "; ", rest
    text = (
        setting,
        *sources,
        " has the spec, the chosen hyperparameters, the saved models' metrics and full digests.",
    )
    items = [_about(name, dataset) for name, dataset in manifest.datasets.items()]
    backbones = dict.fromkeys(table.backbone for table in manifest.tables)
    items += [f"Backbone {b.name}: revision {b.revision[:8]}." for b in backbones if b]
    for table in manifest.tables:
        if table.left_out:
            items.append(
                sentence(f"Also left out of {table.name}: {_with_reasons(table.left_out)}")
            )
    if versions := ", ".join(f"{name} {version}" for name, version in manifest.packages.items()):
        items.append(sentence(f"Software: {versions}"))
    return [Heading("Data and provenance"), Paragraph(text), Bullets(items)]


def _about(name: str, dataset: DatasetRecord) -> str:
    copies: dict[str, list[str]] = {}
    for file in dataset.files:
        copies.setdefault(file.description, []).append(f"{file.path} ({file.sha256[:8]})")
    used = [f"{', '.join(paths)}: {description}" for description, paths in copies.items()]
    credit = f"{name}: {dataset.credit or 'no credit was given'}"
    left_out = [f"Columns left out: {_with_reasons(dataset.left_out)}"] if dataset.left_out else []
    return " ".join(map(sentence, [credit, *used, *left_out, *dataset.notes]))


def _with_reasons(left_out: Mapping[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for column, reason in left_out.items():
        by_reason.setdefault(reason.rstrip(". "), []).append(f"'{column}'")
    return "; ".join(f"{doc.listed(columns)} ({reason})" for reason, columns in by_reason.items())
