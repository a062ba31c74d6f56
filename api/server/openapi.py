"""The OpenAPI document is made when first asked for, so that a start does not wait for it."""

from functools import cache
from typing import Any

from fastapi import FastAPI, Response

from skerry.api.server.dependencies import reply


def complete(app: FastAPI) -> None:
    @cache
    def document() -> dict[str, Any]:
        from skerry.api.server import openapi_document

        openapi_document.complete(made := app.openapi())
        return made

    @app.api_route("/openapi.json", methods=["GET", "HEAD"], include_in_schema=False)
    async def serve() -> Response:
        return reply(document())
