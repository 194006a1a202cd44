"""A request's body, as JSON or as a form with files. Either stays in memory."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import Request
from pydantic import ValidationError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from gpusearch.errors import InputError
from gpusearch.labels import MAX_LABEL_BYTES
from gpusearch.service.limits import MOST_TEMPLATES, check_count, check_values
from gpusearch.service.refusals import Refusal
from gpusearch.service.schemas import Labels, Record, Samples
from gpusearch.text import build_json_object

JSON, FORM = "application/json", "multipart/form-data"
_SMALL = 1 << 16  # Bytes that are parsed sooner than a thread wakes.

logging.getLogger("python_multipart.multipart").disabled = True  # It quotes a damaged form.


class Upload(NamedTuple):
    name: str
    content: bytes
    labels: Labels

    @property
    def suffix(self) -> str:
        """Empty for bare bytes, which clients call such things as file, upload or blob."""
        return Path(self.name.lower()).suffix


class _Parser(MultiPartParser):
    spool_max_size = 0  # Which means that no file is moved to the disk.

    def __init__(self, request: Request) -> None:
        most, self._is_whole = MOST_TEMPLATES + 1, False
        limits = {"max_files": most, "max_fields": 5 * most, "max_part_size": 4 * MAX_LABEL_BYTES}
        super().__init__(request.headers, self._whole(request), **limits)

    def on_part_end(self) -> None:
        """Starlette decodes text that is not UTF-8 as Latin-1, which would garble a label."""
        part = self._current_part
        try:
            part.data.decode()
        except UnicodeDecodeError:
            message = f"the field {part.field_name!r:.40} is not UTF-8 text; send it as UTF-8"
            raise MultiPartException(message) from None
        if part.file is not None:
            # Surrogates make the name invalid as an id, but it still selects the reader.
            _, options = parse_options_header(part.content_disposition)
            part.file.filename = options[b"filename"].decode(errors="surrogateescape")
        super().on_part_end()

    def on_end(self) -> None:
        self._is_whole = True

    async def _whole(self, request: Request) -> AsyncGenerator[bytes, None]:
        async for piece in request.stream():
            yield piece
        if not self._is_whole:  # Its last part would be dropped without a word.
            raise MultiPartException("it ends before its last boundary")


async def read_body[Body: Record](request: Request, kind: type[Body]) -> tuple[Body, list[Upload]]:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        if media_type == JSON:
            text = await request.body()
            if len(text) < _SMALL:
                return _from_json(text, kind), []
            return await asyncio.to_thread(_from_json, text, kind), []
        if media_type == FORM:
            return _from_form(await _Parser(request).parse(), kind)
    except MultiPartException as error:
        status = 413 if error.message.startswith("Too many") else 422
        raise Refusal(status, f"the form cannot be read: {error.message}") from None
    except ValidationError as error:
        raise _explained(error, kind) from None
    raise Refusal(415, f"the Content-Type must be {JSON} or {FORM}; with curl, use --json or -F")


def _from_json[Body: Record](text: bytes, kind: type[Body]) -> Body:
    check_values(text)
    body = kind.model_validate_json(text.removeprefix(b"\xef\xbb\xbf"), strict=True)
    json.loads(text, object_pairs_hook=build_json_object)  # Pydantic keeps a key's last value.
    return body


def _from_form[Body: Record](form: FormData, kind: type[Body]) -> tuple[Body, list[Upload]]:
    takes_files, fields, files = issubclass(kind, Samples), dict[str, list[str]](), []
    for name, value in form.multi_items():
        if isinstance(value, str):
            fields.setdefault(name, []).append(value)
        else:
            with value.file:
                files.append((name, value.filename or "", value.file.read()))
    if any(name != "file" or not takes_files for name, _, _ in files) or "file" in fields:
        raise InputError(
            "send each file as a part named file, with its name; with curl, -F file=@probe.png"
            if takes_files
            else "this request takes no files"
        )
    check_count(len(files))
    labels = {
        name: fields.pop(name) for name in Labels.model_fields if name in fields and takes_files
    }
    for name, values in labels.items():
        if files and len(values) not in (len(files), len(files) if name == "id" else 1):
            choice = "" if name == "id" else ", or one for all"
            raise InputError(f"give one {name} for each file, in their order{choice}")
    options: dict[str, Any] = {
        name: values if name == "ids" or len(values) > 1 else values[0]
        for name, values in fields.items()
        if values != [""]  # How a form leaves an option out.
    }
    return kind.model_validate(options), [
        Upload(name, content, Labels(**{key: own[place % len(own)] for key, own in labels.items()}))
        for place, (_, name, content) in enumerate(files)
    ]


def _explained(error: ValidationError, kind: type[Record]) -> Refusal:
    """Say where and what. Pydantic's own report repeats the input."""
    errors = error.errors(include_input=False, include_url=False, include_context=False)
    first = min(errors, key=lambda each: each["type"] == "missing")  # It may be misspelt.
    place = ".".join(f"{step!s:.24}" for step in first["loc"]) or "the body"
    if first["type"] == "extra_forbidden":
        known = f"; there are {', '.join(kind.model_fields)}" if len(first["loc"]) == 1 else ""
        return Refusal(422, f"there is no field {place}{known}")
    return Refusal(413 if first["type"] == "too_long" else 422, f"{place}: {first['msg']}")
