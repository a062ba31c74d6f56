"""An endpoint that could not be served is refused when it is declared."""

from typing import Annotated

import pytest

from skerry.api.server.bodies import JobUpdate
from skerry.api.server.routing import Router
from skerry.scheduler.service.queries import InstanceQuery, JobFilter


def not_async(): ...
async def bare_parameter(limit: int = 100): ...
async def not_in_the_path(name: str): ...
async def two_queries(one: InstanceQuery, other: JobFilter): ...
async def two_bodies(one: JobUpdate, other: Annotated[bytes, JobUpdate]): ...


@pytest.mark.parametrize(
    "endpoint", [not_async, bare_parameter, not_in_the_path, two_queries, two_bodies]
)
def test_an_endpoint_whose_arguments_no_request_gives_is_refused(endpoint):
    with pytest.raises(TypeError, match=r"GET /things/\{id\}: "):
        Router(None)("GET /things/{id}")(endpoint)
