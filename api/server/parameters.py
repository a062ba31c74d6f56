"""Query parameters that FastAPI would drop without a word.

A misspelt filter would list everything, and a misspelt urgency run a job that was to be held.
"""

from collections.abc import Sequence
from typing import get_origin

from fastapi import Request

from skerry.api.server.problems import ProblemError
from skerry.jobspec.wording import quote, suggestion


async def refuse_unread(request: Request) -> None:
    """Every route depends on this. It knows the parameters that the route's function names."""
    if not request.scope["query_string"]:
        return
    known = {field.alias: field for field in request.scope["route"].dependant.query_params}
    seen = set()
    for name, _ in request.query_params.multi_items():
        if name not in known:
            advice = suggestion(name, known) if known else "this route takes none"
            raise ProblemError(422, f"unknown parameter {quote(name)}; {advice}")
        if name in seen and get_origin(known[name].field_info.annotation) is not Sequence:
            raise ProblemError(422, f"the parameter {quote(name)} may be given only once")
        seen.add(name)
