"""The route that hands out a copy of the database."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import BinaryIO

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from skerry.api.server.auth import require_admin
from skerry.api.server.dependencies import instance_of
from skerry.api.server.routing import make_router

router = make_router("service", "/v1")

_MEDIA_TYPE = "application/vnd.sqlite3"
_CHUNK_BYTES = 256 << 10


@router.get("/backup")
async def backup(request: Request) -> Response:
    """A consistent copy of the database, made while jobs carry on. It holds no output."""
    require_admin(request, "take a backup")
    copy = await instance_of(request).backups.make()
    length = {"Content-Length": str(os.fstat(copy.fileno()).st_size)}
    return StreamingResponse(_chunks(copy), headers=length, media_type=_MEDIA_TYPE)


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
