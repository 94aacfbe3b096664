"""Check values against a pydantic model, and say what is wrong in the spec's own terms."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from dmharness.errors import SpecError, suggest
from dmharness.spec.document import KeyPath, show

Model = TypeVar("Model", bound=BaseModel)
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


def validate(
    model: type[Model], values: object, refuse: Refusal, other_keys: Iterable[str] = ()
) -> Model:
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
    """What the model has against one value, whatever its other fields lack."""
    try:
        model.model_validate({key: value})
    except ValidationError as error:
        return [problem for problem in error.errors() if problem["loc"][:1] == (key,)]
    return []


def _path(problem: ErrorDetails, values: Any) -> KeyPath:
    """The problem's location, without the names of union members that pydantic puts in it."""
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
    """Where pydantic made a number of `true` or "3", or a boolean of `no`.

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
