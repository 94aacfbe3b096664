"""A JSON Schema of specs, for editors. It is draft 7, which they all read.

It knows shapes, names and bounds. What needs arithmetic or data is left to `dmharness run`.
"""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from dmharness.contracts.method import NoMatching
from dmharness.contracts.options import Options, declared_ranges
from dmharness.registry import Catalogue, Registry
from dmharness.schema.fields import Schema, model_schema
from dmharness.spec.models import MethodEntry, Range, Spec, TaskEntry
from dmharness.spec.resolve import TUNABLE_IN_TRAIN
from dmharness.spec.sections import float_options
from dmharness.spec.settings import ModelOptions, TrainOptions

_ANNOTATIONS = ("description", "default")


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _closed(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _names(catalogue: Catalogue[Any]) -> Schema:
    """`enumDescriptions` is what editors show beside each completion."""
    if not catalogue:
        return {"not": {}, "description": f"No {catalogue.kind} is installed."}
    summaries = [entry.summary for entry in catalogue.values()]
    return {"type": "string", "enum": list(catalogue), "enumDescriptions": summaries}


def _naming(schema: Schema, kind: str) -> Schema:
    """The schema with a plugin's name wherever it takes text, alone or in a list."""
    if schema.get("type") == "string":
        return _reference(f"{kind}-name")
    for union in schema.keys() & {"anyOf", "oneOf"}:
        return schema | {union: [_naming(member, kind) for member in schema[union]]}
    return schema | {"items": _naming(schema["items"], kind)} if "items" in schema else schema


def _range(value: Schema) -> Schema:
    schema = model_schema(Range)
    bounded = next((each for each in value.get("anyOf", ()) if each.get("type") == "number"), value)
    schema["properties"] |= {"low": bounded, "high": bounded}
    return {key: schema[key] for key in ("type", "properties", "required", "additionalProperties")}


def _options(model: type[Options], tunable: Collection[str], *, multiply: bool) -> Schema:
    """What each option takes: a value, perhaps a range, and with `multiply` a list of those."""
    properties, ranges = {}, declared_ranges(model)
    for key, field in model_schema(model).get("properties", {}).items():
        notes = {name: field.pop(name) for name in _ANNOTATIONS if name in field}
        if search := ranges.get(key):
            tuned = f"Unless stated, it is tuned from {search.low:g} to {search.high:g}."
            notes["description"] = f"{notes.get('description', '')} {tuned}".strip()
        if model is ModelOptions and key == "encoder":
            field = _naming(field, "encoder")
        forms = [field, _range(field)] if key in tunable else [field]
        if multiply:
            forms = [*forms, {"type": "array", "minItems": 1, "items": _any_of(forms)}]
        properties[key] = notes | _any_of(forms)
    return properties


def _any_of(forms: list[Schema]) -> Schema:
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _settings(*, multiply: bool) -> Schema:
    return {
        "model": _closed(_options(ModelOptions, (), multiply=multiply)),
        "train": _closed(_options(TrainOptions, TUNABLE_IN_TRAIN, multiply=multiply)),
    }


def _when(
    key: str, named: Schema, entry: type[BaseModel], own: type[Options], options: Schema
) -> Schema:
    """If an entry names this plugin, its other keys are the plugin's options."""
    then = _closed(dict.fromkeys(entry.model_fields, True) | options)
    if required := [name for name in options if own.model_fields[name].is_required()]:
        then["required"] = required
    return {"if": {"properties": {key: named}, "required": [key]}, "then": then}


def _method_entry(registry: Registry) -> Schema:
    mapping = model_schema(MethodEntry)
    mapping["properties"]["method"] = _reference("method-name")
    mapping["allOf"] = []
    for name, entry in registry.methods.items():
        own = entry.plugin.Options
        options = _options(own, {*float_options(own), *declared_ranges(own)}, multiply=False)
        options = {} if entry.plugin is NoMatching else options
        mapping["allOf"].append(_when("method", {"const": name}, MethodEntry, own, options))
    return {"if": {"type": "object"}, "then": mapping, "else": _reference("method-name")}


def _task_entry(registry: Registry) -> Schema:
    schema = model_schema(TaskEntry)
    properties = schema["properties"]
    properties |= {key: _naming(properties[key], key) for key in ("task", "dataset")}
    properties |= _settings(multiply=True)
    for name, entry in registry.tasks.items():
        own = entry.plugin.Options
        named = _any_of([{"const": name}, {"type": "array", "contains": {"const": name}}])
        options = _options(own, declared_ranges(own), multiply=True)
        schema.setdefault("allOf", []).append(_when("task", named, TaskEntry, own, options))
    return schema


def spec_schema(registry: Registry) -> Schema:
    schema = model_schema(Spec)
    properties = schema["properties"]
    properties |= _settings(multiply=False)
    properties["methods"]["items"] = _reference("method")
    properties["tasks"]["items"] = _reference("task")
    definitions = {
        **{f"{catalogue.kind}-name": _names(catalogue) for catalogue in registry.catalogues},
        "method": _method_entry(registry),
        "task": _task_entry(registry),
    }
    schema |= {"title": "A dmharness spec", "definitions": definitions}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}
