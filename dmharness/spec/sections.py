"""From the options that a spec states to fixed values, search ranges and alternatives."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar, get_origin

from dmharness.contracts.options import Options, Search, Tunable, declared_ranges
from dmharness.errors import SpecError
from dmharness.spec.document import KeyPath, Source
from dmharness.spec.models import Range
from dmharness.spec.validation import problems_with, validate

OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class Stated:
    """A value, and where the spec has it."""

    value: Any
    path: KeyPath

    def each(self) -> list["Stated"]:
        """The items if it is a list, or else the value alone."""
        if not isinstance(self.value, list | tuple):
            return [self]
        return [Stated(item, (*self.path, index)) for index, item in enumerate(self.value)]


def stated_in(values: Mapping[str, Any] | None, path: KeyPath) -> dict[str, Stated]:
    return {key: Stated(value, (*path, key)) for key, value in (values or {}).items()}


@dataclass(frozen=True)
class Section(Generic[OptionsT]):
    """One group of options: a method's, a task's, `model` or `train`."""

    options: type[OptionsT]
    tunable: Collection[str]
    """The options that may be given a range."""
    source: Source
    path: KeyPath
    other_keys: Iterable[str] = ()

    def alternatives(self, key: str, stated: Stated) -> list[Stated]:
        """The items of a list that multiplies out, or else the value alone."""
        if key not in self.options.model_fields:
            return [stated]
        items = stated.each()
        if not items and get_origin(self.options.model_fields[key].annotation) not in (list, tuple):
            raise self.source.error(stated.path, "the list is empty.")
        problems = problems_with(self.options, key, stated.value)
        if not problems or not items:
            return [stated]
        # An option that takes only lists was meant to get this one, and one of its items is wrong.
        looked_inside = any(isinstance(part, int) for p in problems for part in p["loc"])
        if looked_inside and all(problems_with(self.options, key, item.value) for item in items):
            return [stated]
        return items

    def resolve(
        self, stated: Mapping[str, Stated], defaults: Mapping[str, object] | None = None
    ) -> Tunable[OptionsT]:
        """Stated values are fixed. `defaults` replace the declared ones, and are still tuned."""
        values: dict[str, Any] = {}
        ranges = declared_ranges(self.options)
        for key, default in (defaults or {}).items():
            if isinstance(default, Search):
                ranges[key] = default
            else:
                values[key] = default
        overridden = []
        for key, given in stated.items():
            if self._is_range(key, given.value):
                ranges[key] = self._search(key, given, ranges.get(key))
                overridden.append(key)
            else:
                values[key] = given.value
                ranges.pop(key, None)

        def refuse(path: KeyPath, cause: str) -> SpecError:
            if path and path[0] in stated:
                return self.source.error((*stated[str(path[0])].path, *path[1:]), cause)
            if path and path[0] in values:
                return self.source.error(self.path, f"the task's default for {path[0]}: {cause}")
            return self.source.error((*self.path, *path), cause)

        # With `trials: 0` the default is what trains, so it too must respect a stated range.
        for key in overridden:
            default = values.get(key, self.options.model_fields[key].default)
            low, high = ranges[key].low, ranges[key].high
            values[key] = min(max(default, low), high) if isinstance(default, int | float) else low
        validated = validate(self.options, values, refuse, self.other_keys)
        return Tunable(validated, ranges, frozenset(overridden))

    def _is_range(self, key: str, value: object) -> bool:
        if key not in self.options.model_fields or not isinstance(value, Mapping):
            return False
        if key in self.tunable:
            return True
        return bool(value.keys() & {"low", "high"} and problems_with(self.options, key, value))

    def _search(self, key: str, stated: Stated, declared: Search | None) -> Search:
        def refuse(path: KeyPath, cause: str) -> SpecError:
            return self.source.error((*stated.path, *path), cause)

        if key not in self.tunable:
            others = ", ".join(sorted(self.tunable)) or "none"
            raise refuse((), f"cannot be tuned, so give it one value (tunable here: {others}).")
        given = validate(Range, stated.value, refuse)
        for end in ("low", "high"):
            for problem in problems_with(self.options, key, getattr(given, end)):
                raise refuse((end,), f"outside what {key} allows. {problem['msg']}.")
        log = given.log if given.log is not None else declared is not None and declared.log
        if log and given.low <= 0:
            raise refuse(("low",), "must be above 0 on a log scale. Raise it, or say `log: false`.")
        return Search(given.low, given.high, log)


def float_options(options: type[Options]) -> list[str]:
    fields = options.model_fields.items()
    return [name for name, info in fields if info.annotation in (float, float | None)]


def effective_settings(tunable: Tunable[Options]) -> dict[str, Any]:
    """Each option's range if it is tuned, and otherwise its value."""
    ranges = {key: asdict(search) for key, search in tunable.ranges.items()}
    return tunable.values.model_dump(mode="json") | ranges
