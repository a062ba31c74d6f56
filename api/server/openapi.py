"""The OpenAPI document is made when first asked for, so that a start does not wait for it."""

from functools import cache
from typing import Any

from fastapi import FastAPI


def complete(app: FastAPI) -> None:
    from_routes = app.openapi

    @cache
    def document() -> dict[str, Any]:
        from skerry.api.server import openapi_document

        openapi_document.complete(made := from_routes())
        return made

    app.openapi = document  # type: ignore[method-assign]
