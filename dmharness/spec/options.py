"""Turn the options that a spec states into values and search ranges, or say what is wrong."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from dmharness.contracts.options import Options, Search, Tunable, declared_ranges, search_for
from dmharness.errors import SpecError, suggest
from dmharness.spec.document import KeyPath, Locator, show
from dmharness.spec.models import Range
from dmharness.text import printable

Refusal = Callable[[KeyPath, str], SpecError]
"""Makes the error for a cause at a path within the values."""

# pydantic names Python's types, which mean little in a YAML file.
_EXPECTED = {
    **dict.fromkeys(["dict_type", "model_type"], "a mapping of keys to values"),
    **dict.fromkeys(["list_type", "tuple_type"], "a list"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "a whole number"),
    **dict.fromkeys(["float_type", "float_parsing"], "a number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "true or false"),
    "string_type": "text",
}


def validate[Checked: BaseModel](
    model: type[Checked], values: object, refuse: Refusal, other_keys: Iterable[str] = ()
) -> Checked:
    """`other_keys` are valid beside the model's own, and so are offered for a misspelt key."""
    try:
        result = model.model_validate(values)
    except ValidationError as error:
        # A misspelt key is also a missing one, and a union fails once for each of its members.
        problems = [(_path(problem, values), problem) for problem in error.errors()]
        path, problem = min(
            problems, key=lambda pair: (pair[1]["type"] != "extra_forbidden", -len(pair[0]))
        )
        raise refuse(*_explain(path, problem, model, other_keys)) from None
    for path, cause in _conversions((), values, result):
        raise refuse(path, cause)
    return result


def problems_with(model: type[BaseModel], key: str, value: object) -> list[ErrorDetails]:
    """Return the model's objections to one value, whatever its other fields lack."""
    try:
        model.model_validate({key: value})
    except ValidationError as error:
        return [problem for problem in error.errors() if problem["loc"][:1] == (key,)]
    return []


def _path(problem: ErrorDetails, values: Any) -> KeyPath:
    """Return the problem's location, without the names of union members that pydantic adds."""
    path: list[str | int] = []
    for key in problem["loc"]:
        in_list = isinstance(values, list | tuple) and key in range(len(values))
        if in_list or (isinstance(values, Mapping) and key in values):
            path.append(key)
            values = values[key]
    return tuple(path)


def _explain(
    path: KeyPath, problem: ErrorDetails, model: type[BaseModel], other_keys: Iterable[str]
) -> tuple[KeyPath, str]:
    kind, given = problem["type"], problem["input"]
    if kind == "extra_forbidden":
        advice = suggest(path[0], [*model.model_fields, *other_keys]) if len(path) == 1 else ""
        return path, f"unknown key '{path[-1]}'. {advice}".strip()
    if kind == "missing" and isinstance(given, Mapping):
        key = str(problem["loc"][-1])
        for misspelt in difflib.get_close_matches(key, list(given), n=1, cutoff=0.7):
            return (*path, misspelt), f"unknown key '{misspelt}'. {suggest(misspelt, [key])}"
        return path, f"the key '{key}' is missing."
    if isinstance(given, list | tuple) and not given:
        return path, "the list is empty."
    if kind == "literal_error" and isinstance(given, str):
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return path, f"unknown value '{given}'. {suggest(given, choices)}"
    if kind in _EXPECTED:
        return path, f"must be {_EXPECTED[kind]}, not {show(given)}."
    if kind == "value_error":
        return path, f"{str(problem['ctx']['error']).rstrip('.')}."
    return path, f"{problem['msg'].replace('Input should', 'must')}, not {show(given)}."


def _conversions(path: KeyPath, given: object, kept: object) -> Iterator[tuple[KeyPath, str]]:
    """Yield the places where pydantic made a number of `true` or "3", or a boolean of `no`.

    Its strict mode would refuse those, but also a list for a tuple and a name for an enum.
    """
    if isinstance(kept, BaseModel):
        kept = dict(kept)
    if isinstance(given, Mapping) and isinstance(kept, Mapping):
        for key in filter(kept.__contains__, given):
            yield from _conversions((*path, key), given[key], kept[key])
    elif isinstance(given, list | tuple) and isinstance(kept, list | tuple):
        for index, pair in enumerate(zip(given, kept, strict=False)):
            yield from _conversions((*path, index), *pair)
    elif isinstance(kept, bool):
        if not isinstance(given, bool):
            yield path, f"must be true or false, not {show(given)}."
    elif isinstance(kept, int | float) and isinstance(given, bool | str):
        yield path, f"must be a number, not {show(given)}."


@dataclass(frozen=True)
class Stated:
    """A value, and where the spec has it."""

    value: Any
    path: KeyPath

    def each(self) -> list["Stated"]:
        """Return the items if the value is a list, or else the value alone."""
        if not isinstance(self.value, list | tuple):
            return [self]
        return [Stated(item, (*self.path, index)) for index, item in enumerate(self.value)]


def stated_in(values: Mapping[str, Any] | None, path: KeyPath) -> dict[str, Stated]:
    return {key: Stated(value, (*path, key)) for key, value in (values or {}).items()}


@dataclass(frozen=True)
class Section[OptionsT: Options]:
    """One group of options: a method's, a task's, `model` or `train`."""

    options: type[OptionsT]
    tunable: Collection[str]
    """The options that may be given a range."""
    source: Locator
    path: KeyPath
    other_keys: Iterable[str] = ()

    def alternatives(self, key: str, stated: Stated) -> list[Stated]:
        """Return the items of a list that multiplies out, or else the value alone."""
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
                ranges[key] = search_for(self.options, key, default)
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
            others = ", ".join(sorted(set(self.tunable))) or "none"
            raise refuse((), f"cannot be tuned, so give it one value (tunable here: {others}).")
        given = validate(Range, stated.value, refuse)
        for end in ("low", "high"):
            for problem in problems_with(self.options, key, getattr(given, end)):
                raise refuse((end,), f"outside what {key} allows. {problem['msg']}.")
        log = given.log if given.log is not None else declared is not None and declared.log
        if log and given.low <= 0:
            raise refuse(("low",), "must be above 0 on a log scale. Raise it, or say `log: false`.")
        return search_for(self.options, key, Search(given.low, given.high, log))


def numeric_options(options: type[Options]) -> list[str]:
    """Return the options that a spec may give a range for, in a method or a model."""
    numeric = (float, float | None, int, int | None)
    fields = options.model_fields.items()
    return [
        *(name for name, info in fields if info.annotation in numeric),
        *declared_ranges(options),
    ]


def effective_settings(tunable: Tunable[Options]) -> dict[str, Any]:
    """Return each option's range if it is tuned, and otherwise its value."""
    ranges = {key: asdict(search) for key, search in tunable.ranges.items()}
    return tunable.values.model_dump(mode="json") | ranges


@dataclass
class StatedKey:
    """A key of the spec, shared by the tables that it sets something for.

    Some causes show in the spec and others only in a table's data, so tables are ruled out one by
    one. A table that `--only` leaves out is never ruled out by its data.
    """

    name: str
    """A task's option, or a key such as `model.hidden`."""
    location: str
    tables: set[str] = field(default_factory=set)
    """The names of the tables that it may still affect."""
    causes: list[str] = field(default_factory=list)

    def rule_out(self, table: str, cause: str) -> None:
        """Note that the key has no effect on this table. Raises SpecError if no table is left."""
        self.tables.discard(table)
        if cause not in self.causes:
            self.causes.append(cause)
        if not self.tables:
            raise no_effect(self.location, self.name, ", or ".join(self.causes))


def no_effect(location: str, key: str, cause: str) -> SpecError:
    return SpecError(printable(f"{location}: `{key}` has no effect, because {cause}. Remove it."))


def stated_keys(
    by_table: Mapping[str, Mapping[str, Stated]], source: Locator
) -> dict[str, list[StatedKey]]:
    """Return the keys of each table, from the values that the spec states for it."""
    shared: dict[KeyPath, StatedKey] = {}
    keys: dict[str, list[StatedKey]] = {table: [] for table in by_table}
    for table, values in by_table.items():
        for name, stated in values.items():
            # A value such as `channels: []` or `dropout: 0` switches off what is off anyway, so
            # the user gets what was asked for.
            if not stated.value:
                continue
            if stated.path not in shared:
                shared[stated.path] = StatedKey(name, source.locate(stated.path))
            shared[stated.path].tables.add(table)
            keys[table].append(shared[stated.path])
    return keys
