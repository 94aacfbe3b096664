"""The JSON Schema of each field of a pydantic model, described by the docstring below it."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

Schema = dict[str, Any]


def _docstrings(model: type) -> Iterator[tuple[str, str]]:
    """Inherited ones first. pydantic could read them too, but at every import of every model."""
    for owner in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        except (OSError, TypeError, SyntaxError):  # made at run time, as in a notebook
            continue
        for field, below in pairwise(getattr(definition, "body", ())):
            match field, below:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, " ".join(text.split())


class _Described(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        """A type of a plugin's own takes any value here, and is judged when the spec runs."""
        return {}

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        properties = generated.get("properties", {})
        for name, text in dict(_docstrings(schema["cls"])).items():
            if name in properties:
                properties[name].setdefault("description", text)
        return generated


def model_schema(model: type[BaseModel]) -> Schema:
    """With nested models written out in place, since those of two plugins may share a name."""
    schema = model.model_json_schema(schema_generator=_Described)
    definitions = schema.pop("$defs", {})

    def inlined(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [inlined(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        rest = {key: inlined(value, within) for key, value in node.items() if key != "$ref"}
        name = node.get("$ref", "").rpartition("/")[2]
        if not name or name in within:
            return rest
        return inlined(definitions[name], (*within, name)) | rest

    whole: Schema = inlined(schema, ())
    return whole
