"""The leaderboard's README.md, and the excerpt of it for a project's own README."""

from collections.abc import Sequence

from dmharness import records
from dmharness.records import Manifest
from dmharness.reporting import tables
from dmharness.reporting.answer import answer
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
from dmharness.reporting.standings import Standings
from dmharness.reporting.wording import counted, sentence

METHOD = (
    "Hyperparameters and recommendations come from validation data alone. A method is recommended "
    "only if its validation gain over no matching passes a paired t test over seeds at 5%, with "
    "Holm's correction across the methods.",
    "Ranks come from the test split. Rows share a rank if paired t tests over seeds (5%, Holm's "
    "correction within the table) tell no two of them apart. With few seeds that is weak evidence "
    "of a tie.",
    "The intervals cover what a seed varies. All seeds use the hyperparameters of one search, so "
    "the luck of that search is not in them.",
    "Training time is one run's share of the stack of runs that it trained in, without tuning.",
)


def front_page(manifest: Manifest, board: Sequence[Standings], others: Sequence[Page]) -> Page:
    blocks: list[Block] = [Bullets([answer(standings) for standings in board])]
    if others:
        blocks += [
            Paragraph(("See also: ", Link(page.title, f"{file_stem(page.name)}.md"), "."))
            for page in others
        ]
    if board:
        blocks += [Heading("Overview"), tables.overview(board)]
    for standings in board:
        blocks += _section(standings)
    blocks += [Heading("How to read this page"), Bullets(METHOD), *_provenance(manifest)]
    return Page("README", f"Leaderboard: {manifest.name}", blocks)


def excerpt(page: Page) -> list[Block]:
    """The overview and the first figure, under the heading of its section."""
    blocks: list[Block] = [*[b for b in page.blocks if isinstance(b, Table)][:1]]
    section = ""
    for block in page.blocks:
        if isinstance(block, Heading):
            section = block.text
        elif isinstance(block, Figure):
            blocks.append(Figure(block.name, f"{section}: {block.caption}", block.panels))
            break
    return [*blocks, Paragraph((Link("The whole leaderboard", "README.md"), " has the intervals."))]


def _section(standings: Standings) -> list[Block]:
    title, report = standings.title, standings.report
    blocks: list[Block] = [Heading(title[:1].upper() + title[1:]), tables.results(standings)]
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
    datasets = []
    for name, dataset in manifest.datasets.items():
        copies: dict[str, list[str]] = {}
        for file in dataset.files:
            copies.setdefault(file.description, []).append(f"{file.path} ({file.sha256[:8]})")
        used = [f"{', '.join(files)}: {description}" for description, files in copies.items()]
        credit = f"{name}: {dataset.credit or 'no credit was given'}"
        datasets.append(" ".join(map(sentence, [credit, *used])))
    versions = ", ".join(f"{name} {version}" for name, version in manifest.packages.items())
    software = [sentence(f"Software: {versions}")] if versions else []
    return [Heading("Data and provenance"), Paragraph(run), Bullets([*datasets, *software])]
