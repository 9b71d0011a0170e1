"""The OpenAPI description. Routes read their own bodies, so FastAPI is told their types here."""

from typing import Any

import fastapi
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from jetllama.server.dialects.bodies import Body
from jetllama.server.dialects.dialect import Json

_REFERENCE = "#/components/schemas/{model}"


def _json_of(kind: type[Body]) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}}


class Description:
    def __init__(self, version: str) -> None:
        self._version = version
        self._types: list[type[Body]] = []

    def operation(self, request: type[Body], reply: type[Body], *, streams: bool = False) -> Json:
        """A route's `openapi_extra`."""
        self._types += [request, reply]
        content = _json_of(reply)
        if streams:
            content["text/event-stream"] = {"schema": {"type": "string"}}
        return {
            "requestBody": {"required": True, "content": _json_of(request)},
            "responses": {
                "200": {"content": content},
                "default": {"description": "An error, as a JSON object that names its cause."},
            },
            "security": [{}, {"apiKey": []}],
        }

    def document(self, app: fastapi.FastAPI) -> Json:
        document: Json = get_openapi(title="jetllama", version=self._version, routes=app.routes)
        wanted: Any = [(kind, "validation") for kind in dict.fromkeys(self._types)]
        _, schemas = models_json_schema(wanted, ref_template=_REFERENCE)
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(schemas["$defs"])
        components["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
        return document
