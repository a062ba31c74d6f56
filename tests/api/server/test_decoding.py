import asyncio
import gc
import sys

from skerry.api.server import bodies
from skerry.jobspec.errors import JobspecError


def test_a_large_body_that_is_refused_is_freed_without_the_garbage_collector():
    body = b'{"jobspecs": [%b{"bad": 1}]}' % (b'{"command": ["true"]},' * 20_000)
    references = sys.getrefcount(body)

    async def is_refused():
        try:
            await bodies.decode(body, bodies.read_bulk)
        except JobspecError:
            await asyncio.sleep(0.05)  # for its thread to end
            return True

    gc.disable()
    try:
        assert asyncio.run(is_refused())
        assert sys.getrefcount(body) == references
    finally:
        gc.enable()
