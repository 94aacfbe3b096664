"""The hooks of a report plugin, the reports at hand, and which of them judges a table."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType, ModuleType

from pluggy import PluginManager

from dmharness.added import AddedFile, adding, cause_of
from dmharness.entry_points import BrokenPlugin, load_entry_points
from dmharness.errors import PluginError, UserError
from dmharness.hookspecs import hookspec
from dmharness.records import MANIFEST_FILE, ReportRecord, TableRecord
from dmharness.reporting.contract import TaskReport
from dmharness.reporting.document import Page
from dmharness.reporting.results import TableResults
from dmharness.reporting.standings import Standings

GROUP = "dmharness.reports"
REPORTS_HOOK, PAGES_HOOK = "dmharness_task_reports", "dmharness_pages"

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


@dataclass(frozen=True)
class Provided:
    report: type[TaskReport]
    record: ReportRecord


class AddedReports(dict[str, Provided]):
    """The reports that were given with `--add`, by task. They take the place of installed ones."""

    def add(self, reports: Iterable[type[TaskReport]], source: str) -> None:
        for report in reports:
            record = ReportRecord(task=report.task, source=source, added=True)
            first = self.setdefault(report.task, Provided(report, record))
            if first.report is not report:
                raise PluginError(
                    f"{first.record.source} already has a report for '{report.task}'."
                )

    def add_file(self, path: Path) -> None:
        """Take a file's reports, and ignore whatever else it provides."""
        with adding(path):
            self.add(reports_in(AddedFile.read(path).execute()), path.name)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, whatever judges stored results has these reports at hand."""
        token = _added.set(self)
        try:
            yield
        finally:
            _added.reset(token)


_added: ContextVar[Mapping[str, Provided]] = ContextVar("added", default=MappingProxyType({}))


@dataclass
class Sections:
    provided: dict[str, Provided] = field(default_factory=dict)
    pages: list[PageMaker] = field(default_factory=list)
    broken: list[BrokenPlugin] = field(default_factory=list)

    @property
    def reports(self) -> dict[str, type[TaskReport]]:
        return {task: each.report for task, each in self.provided.items()}

    @property
    def warnings(self) -> list[str]:
        return [f"The report {plugin}. It was left out." for plugin in self.broken]

    def board(self, tables: Sequence[TableResults]) -> list[Standings]:
        return [Standings(self._report_of(table.record)(table)) for table in tables]

    def _report_of(self, table: TableRecord) -> type[TaskReport]:
        """Raises PluginError if the run's report is absent: the defaults know no requirement."""
        used = table.report
        for task in (table.task, *([used.task] if used else [])):
            found = self.provided.get(task)
            if found and (found.record.added or not (used and used.added)):
                return found.report
        if used is None:
            return TaskReport
        remedy = "Give its file with --add." if used.added else "Install or mend that package."
        cause = (
            f"{MANIFEST_FILE} says that table {table.name} is judged by the report for "
            f"'{used.task}' from {used.source}, which is not at hand. {remedy}"
        )
        raise PluginError("\n  ".join([cause, *map(str, self.broken)]))


@contextmanager
def naming_failed_reports() -> Iterator[None]:
    """Turn an exception in a report into a message. It may have met an edited manifest."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if isinstance(report := frame.f_locals.get("self"), TaskReport):
                raise PluginError(
                    f"The report {type(report).__name__} failed with {cause_of(error)} "
                    f"({frame.f_code.co_filename}, line {line}). If {MANIFEST_FILE} or a CSV file "
                    "was edited, restore it. Otherwise the report needs mending."
                ) from error
        raise


def at_hand() -> Sections:
    """The installed sections, with any added reports that are in use."""
    sections = installed()
    sections.provided |= _added.get()
    return sections


def installed() -> Sections:
    loaded, broken = load_entry_points(GROUP)
    sections = Sections(broken=broken)
    for plugin in loaded:
        try:
            # A manager for each plugin, so that one's fault does not silence the others.
            manager = _manager(plugin.module)
            manager.check_pending()
            reports = {report.task: report for report in reports_in(plugin.module)}
            sections.pages += [page for some in manager.hook.dmharness_pages() for page in some]
        except Exception as error:
            broken.append(BrokenPlugin(plugin.name, plugin.package, cause_of(error)))
            continue
        for task, report in reports.items():
            if first := sections.provided.get(task):
                raise PluginError(
                    f"Task '{task}' has a report section in both {plugin.package} and "
                    f"{first.record.source}. Uninstall one of them."
                )
            record = ReportRecord(task=task, source=plugin.package, added=False)
            sections.provided[task] = Provided(report, record)
    return sections


def reports_in(module: ModuleType) -> list[type[TaskReport]]:
    """What a module's hook returns."""
    reports = []
    for returned in _manager(module).hook.dmharness_task_reports():
        if not isinstance(returned, Iterable):
            raise PluginError(f"{REPORTS_HOOK} must return a list of classes, not {returned!r}.")
        reports += [as_report(item) for item in returned]
    return reports


def as_report(item: object) -> type[TaskReport]:
    if not (isinstance(item, type) and issubclass(item, TaskReport)):
        raise PluginError(f"{item!r} is not a subclass of TaskReport.")
    if not isinstance(getattr(item, "task", None), str):
        raise PluginError(f"{item.__name__}.task must be the name of the task that it reports on.")
    return item


def _manager(module: ModuleType) -> PluginManager:
    manager = PluginManager("dmharness")
    manager.add_hookspecs(Hooks)
    manager.register(module)
    return manager
