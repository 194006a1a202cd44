"""The OpenAPI document, and a page of it that needs no script. Neither knows of any gallery."""

from typing import Any

from pydantic.json_schema import models_json_schema

import gpusearch
from gpusearch.reports import markup
from gpusearch.service import schemas
from gpusearch.service.bodies import FORM, JSON
from gpusearch.service.routes import Routes

Schema = dict[str, Any]

# By the name of the route: its body and its answer.
OPERATIONS: dict[str, tuple[type[schemas.Record] | None, type[schemas.Record] | None]] = {
    "identify": (schemas.Identify, schemas.Identified),
    "verify": (schemas.Verify, schemas.Verified),
    "enroll": (schemas.Enroll, schemas.Enrolled),
    "delete": (schemas.Delete, schemas.Deleted),
    "health": (None, schemas.Health),
    "metrics": (None, None),
}
_FAILURES = {
    "401": "The token is missing or wrong.",
    "403": "The token or the server may only read.",
    "404": "No such id or subject is enrolled.",
    "408": "The body came too slowly.",
    "409": "An id is taken by other bits, or a template is a duplicate of another subject's.",
    "413": "The request or its answer is too large.",
    "415": "The body is neither JSON nor a form.",
    "422": "An input or an option is at fault.",
    "429": "The server is full. Try again after Retry-After seconds.",
    "500": "The gallery is damaged, or the disk or the device failed.",
    "503": "Another program is writing, or memory ran out. Try again after Retry-After seconds.",
}
_SUMMARY = (
    "Identify an iris among millions. Send the header Authorization: Bearer TOKEN with every "
    "request. A body is JSON, or a form with the same fields: curl -F file=@probe.png -F top=3."
)
_HOME = "#/components/schemas/"


def document() -> Schema:
    models = [model for pair in OPERATIONS.values() for model in pair if model] + [schemas.Error]
    _, found = models_json_schema(
        [(model, "validation") for model in models], ref_template=_HOME + "{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpusearch", "version": gpusearch.__version__, "description": _SUMMARY},
        "security": [{"token": []}],
        "paths": {f"/{name}": _path(name, found["$defs"]) for name in OPERATIONS},
        "components": {
            "schemas": found["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _path(name: str, known: dict[str, Schema]) -> Schema:
    def json_of(model: type[schemas.Record]) -> Schema:
        return {JSON: {"schema": {"$ref": _HOME + model.__name__}}}

    body, answer = OPERATIONS[name]
    content = json_of(answer) if answer else {"text/plain": {"schema": {"type": "string"}}}
    responses = {"200": {"description": "Done.", "content": content}}
    for status in _FAILURES if body else ["401", "422"]:
        responses[status] = {"description": _FAILURES[status], "content": json_of(schemas.Error)}
    if answer is schemas.Health:
        responses["503"] = {"description": "Searches fail.", "content": content}
    summary = getattr(Routes, name).__doc__
    operation = {"operationId": name, "summary": summary, "responses": responses}
    if body is None:
        return {"get": operation}
    content = json_of(body) | {FORM: {"schema": _form(known[body.__name__])}}
    return {"post": operation | {"requestBody": {"required": True, "content": content}}}


def _form(schema: Schema) -> Schema:
    fields = dict(schema["properties"])
    if fields.pop("templates", None):
        fields["file"] = {"type": "array", "items": {"type": "string", "format": "binary"}}
        for label in schemas.Labels.model_fields:
            fields[label] = {"type": "array", "items": {"type": "string"}}
    # Generators of clients name a class after each title.
    return schema | {"title": f"{schema['title']}Form", "properties": fields}


def page(document: Schema) -> str:
    known, shown = document["components"]["schemas"], set[str]()

    def table(title: str, name: str) -> str:
        shown.add(name)
        rows = [
            (field, _kind(schema), schema.get("description", ""))
            for field, schema in known[name]["properties"].items()
        ]
        return markup.heading(title) + markup.table(
            ("Field", "Type", "Meaning"), rows, labels=[1, 2]
        )

    blocks = [
        markup.paragraph(document["info"]["description"]),
        '<p class="note">For tools, this is also at <a href="openapi.json">openapi.json</a>.</p>',
    ]
    for name, models in OPERATIONS.items():
        ((method, operation),) = document["paths"][f"/{name}"].items()
        titled = zip(("Request", "Answer"), models, strict=True)
        tables = [table(title, model.__name__) for title, model in titled if model]
        summary = markup.paragraph(operation["summary"] or "")
        blocks.append(markup.section(f"{method.upper()} /{name}", [summary, *tables]))
    statuses = markup.table(("Status", "Meaning"), _FAILURES.items(), labels=[1])
    blocks.append(markup.section("Failures", [statuses, table("Answer", "Error")]))
    parts = [table(name, name) for name in known if name not in shown]
    return markup.document("The gpusearch API", [*blocks, markup.section("Parts", parts)])


def _kind(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_kind, schema["anyOf"]))
    if "items" in schema:
        return f"list of {_kind(schema['items'])}"
    if "$ref" in schema:
        return schema["$ref"].removeprefix(_HOME)
    return " or ".join(schema.get("enum", [schema["type"]]))
