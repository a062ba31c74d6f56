"""Refusing a submission that can never fit, without holding up other requests."""

import asyncio
import time

from skerry.scheduler.submission import Submission, TooCostlyError, UnsatisfiableError
from skerry.scheduler.why.explainer import Explainer

_MOST_SECONDS = 30.0
_STRETCH_SECONDS = 0.02


async def refuse_what_never_fits(submission: Submission, explainer: Explainer) -> bool:
    """Says whether it took so long that it let other work run meanwhile."""
    previous, spent, began = None, 0.0, time.monotonic()
    for index, jobspec in enumerate(submission.jobspecs):
        if jobspec.request is previous:
            continue
        if index and (stretch := time.monotonic() - began) > _STRETCH_SECONDS:
            if (spent := spent + stretch) > _MOST_SECONDS:
                raise TooCostlyError(
                    f"checking that the first {index:,} jobspecs can fit took all the time "
                    "that one request may; send fewer at once"
                )
            await asyncio.sleep(0)
            began = time.monotonic()
        previous = jobspec.request
        if reason := explainer.why_never(jobspec.request):
            raise UnsatisfiableError(index, reason)
    return spent > 0
