"""A JSON Schema of catalog files, for editors. It is derived from the protos."""

import ast
import itertools
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from trainshape.domain.catalogs import MAX_SHAPES
from trainshape.domain.names import SHAPE_PATTERN
from trainshape.v1 import resources_pb2 as pb
from trainshape.wire.limits import MAX_CHARACTERS

_TEXT = {"type": "string", "maxLength": MAX_CHARACTERS}
_SCALARS: dict[int, dict[str, Any]] = {
    FieldDescriptor.TYPE_STRING: _TEXT,
    FieldDescriptor.TYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.TYPE_DOUBLE: {"type": "number", "minimum": 0},
    FieldDescriptor.TYPE_INT32: {"type": "integer", "minimum": 0, "maximum": 2**31 - 1},
    # Proto3 JSON writes these as strings.
    FieldDescriptor.TYPE_INT64: {
        "type": ["integer", "string"],
        "minimum": 0,
        "pattern": "^[0-9]+$",
    },
}
_NARROWER: dict[str, dict[str, Any]] = {
    "Catalog.shapes": {"maxItems": MAX_SHAPES},
    "CatalogShape.name": {"pattern": f"^{SHAPE_PATTERN}$"},
    "Snapshot.node_count": {"minimum": 1},
    "Snapshot.accelerator_count": {"minimum": 1},
    "Snapshot.max_supported_context_length": {"minimum": 1},
}
# The other required fields say so in their comments.
_ALSO_REQUIRED = frozenset({"CatalogShape.name", "CatalogShape.snapshot"})


def json_schema() -> dict[str, Any]:
    schema = _message(pb.Catalog.DESCRIPTOR, _comments())
    schema["properties"]["$schema"] = {"description": "Where this schema is.", "type": "string"}
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": "trainshape catalog", **schema}


def _message(message: Descriptor, comments: dict[str, str]) -> dict[str, Any]:
    properties = {}
    required = []
    for field in message.fields:
        name = f"{message.name}.{field.name}"
        properties[field.name] = {
            "description": comments[name],
            **_field(field, comments),
            **_NARROWER.get(name, {}),
        }
        if "Required" in comments[name] or name in _ALSO_REQUIRED:
            required.append(field.name)
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | {"required": required} if required else schema


def _field(field: FieldDescriptor, comments: dict[str, str]) -> dict[str, Any]:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {"type": "object", "additionalProperties": _TEXT}
    if field.message_type:
        item = _message(field.message_type, comments)
    elif field.enum_type:
        item = {"enum": [value.name for value in field.enum_type.values if value.number]}
    else:
        item = _SCALARS[field.type]
    return {"type": "array", "items": item} if field.is_repeated else item


def _comments() -> dict[str, str]:
    """The protos' comments, by `Message.field`. Descriptors lack them, but the stubs have them."""
    stubs = (files("trainshape.v1") / "resources_pb2.pyi").read_text(encoding="utf-8")
    comments = {}
    for message in ast.parse(stubs).body:
        if not isinstance(message, ast.ClassDef):
            continue
        for pair in itertools.pairwise(message.body):
            match pair:
                case (ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(comment)))) | (
                    _,
                    ast.FunctionDef(name=name, body=[ast.Expr(ast.Constant(str(comment)))]),
                ):
                    comments[f"{message.name}.{name}"] = " ".join(comment.split())
    return comments
