"""The hooks of a report plugin, and the sections that the installed plugins register."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pluggy import PluginManager

from dmharness.entry_points import BrokenPlugin, describe_failure, load_entry_points
from dmharness.errors import PluginError
from dmharness.hookspecs import hookspec
from dmharness.reporting.contract import TaskReport
from dmharness.reporting.document import Page
from dmharness.reporting.standings import Standings

GROUP = "dmharness.reports"

PageMaker = Callable[[Sequence[Standings]], Page | None]
"""Given every table, a page of its own, or None if it has nothing to say about them."""


class Hooks:
    @hookspec
    def dmharness_task_reports(self) -> Iterable[type[TaskReport]]:
        """The plugin's report sections, one for each task."""
        raise NotImplementedError

    @hookspec
    def dmharness_pages(self) -> Iterable[PageMaker]:
        """The plugin's further pages."""
        raise NotImplementedError


@dataclass
class Sections:
    reports: dict[str, type[TaskReport]] = field(default_factory=dict)
    pages: list[PageMaker] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """A sentence for each plugin that is broken, and so left out."""


def installed() -> Sections:
    loaded, broken = load_entry_points(GROUP)
    sections = Sections()
    for plugin in loaded:
        # A manager for each plugin, so that one's fault does not silence the others.
        manager = PluginManager("dmharness")
        manager.add_hookspecs(Hooks)
        try:
            manager.register(plugin.module, plugin.name)
            manager.check_pending()
            reports = {r.task: r for some in manager.hook.dmharness_task_reports() for r in some}
            sections.pages += [page for some in manager.hook.dmharness_pages() for page in some]
        except Exception as error:
            broken.append(BrokenPlugin(plugin.name, plugin.package, describe_failure(error)))
            continue
        if twice := sorted(reports.keys() & sections.reports.keys()):
            raise PluginError(
                f"Task '{twice[0]}' has a report section in both {plugin.package} and "
                f"{sections.reports[twice[0]].__module__}. Uninstall one of them."
            )
        sections.reports |= reports
    sections.warnings += [f"The report {plugin}. It was left out." for plugin in broken]
    return sections
