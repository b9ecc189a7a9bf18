"""Parses a request body, which is JSON or a multipart form as sent by `curl -F`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request

from cutstan.errors import CutstanError
from cutstan.service.limits import MEGABYTE, Limits
from cutstan.service.schemas import ModelRequest
from cutstan.syntax.includes import MAX_INCLUDES, MemoryIncludeResolver, expand_includes

Body = TypeVar("Body", bound=ModelRequest)
_TEXT_FIELDS = ("model", "cut", "data", "name", "engine", "metric")  # any other field of a form is JSON


def describe_request_body(body_type: type[ModelRequest]) -> dict[str, Any]:
    """Returns the OpenAPI `requestBody` of `body_type`, for both content types."""
    schema = body_type.model_json_schema()
    file_schema = {"type": "string", "format": "binary"}
    fields = {name: field_schema for name, field_schema in schema["properties"].items() if name != "includes"}
    fields |= dict.fromkeys(("model", "cut", "data"), file_schema) | {
        "include": {"type": "array", "items": file_schema}
    }
    form_schema = {
        "type": "object",
        "properties": fields,
        "required": schema["required"],
        "additionalProperties": False,
    }
    content = {"application/json": {"schema": schema}, "multipart/form-data": {"schema": form_schema}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body(request: Request, body_type: type[Body], limits: Limits) -> Body:
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    text = await _convert_form_to_json(request, limits) if is_form else await request.body()
    return await run_in_threadpool(_validate_body, body_type, text.removeprefix(b"\xef\xbb\xbf"))


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Formats the first ten Pydantic errors, omitting the input, which may be large."""
    lines = [f"{'.'.join(map(str, error['loc']))[:100] or 'The body'}: {error['msg']}." for error in errors]
    return "\n".join(lines[:10])


def _validate_body(body_type: type[Body], text: bytes) -> Body:
    try:
        body = body_type.model_validate_json(text)
    except ValidationError as error:
        raise CutstanError(format_validation_errors(error.errors(include_input=False))) from None
    expand_includes(
        body.model, body.name, MemoryIncludeResolver(body.includes)
    )  # so that a missing file is rejected at once
    return body


async def _convert_form_to_json(request: Request, limits: Limits) -> bytes:
    values: dict[str, Any] = {}
    includes: dict[str, str] = {}
    async with request.form(max_files=MAX_INCLUDES + 10, max_part_size=limits.max_body_megabytes * MEGABYTE) as form:
        for field, part in form.multi_items():
            text = await _read_upload(field, part) if isinstance(part, UploadFile) else part
            filename = part.filename if isinstance(part, UploadFile) else None
            if field == "include" and not filename:
                raise CutstanError("Each include must be a file with a name.", hint="Send it as -F include=@FILE.")
            if filename in includes if field == "include" else field in values:
                raise CutstanError(f"{filename if field == 'include' else field} is given twice.")
            if field == "include":
                includes[str(filename)] = text
            else:
                values[field] = text if field in _TEXT_FIELDS else _parse_json_field(field, text)
            if field == "model" and filename and "name" not in form:
                values["name"] = filename
    return json.dumps({"includes": includes} | values).encode()


async def _read_upload(field: str, file: UploadFile) -> str:
    try:  # as for local files, invalid bytes in a program's comments are tolerated
        return (await file.read()).decode("utf-8-sig", "replace" if field in ("model", "include") else "strict")
    except UnicodeDecodeError:
        raise CutstanError(f"The {field} file is not UTF-8 text.", hint="Save it as UTF-8.") from None


def _parse_json_field(field: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise CutstanError(f"{field[:100]} must be a number or a JSON object, not {text[:40]!r}.") from None
