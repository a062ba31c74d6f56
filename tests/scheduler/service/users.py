"""Callers of the services, and short ways to submit as one."""

from skerry.jobspec import jobid
from skerry.jobspec.builder import build
from skerry.jobspec.parser import parse
from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import SubmitOptions
from skerry.scheduler.service.submissions import Bulk

ADA = Caller(User("ada", 1000), Role.USER)
BOB = Caller(User("bob", 1001), Role.USER)
ADMIN = Caller(User("root", 0), Role.ADMIN)
WHOLE_NODE = {"cores": 40}


def jobspec(command=("true",), **arguments):
    """Takes the arguments of `build`."""
    return parse(build(command, **arguments))


def submit(rig, caller, asked=None, retry=None, **options):
    """The new job's id, as users write it."""
    submissions, one = rig.runtime.services.submissions, jobspec(**asked or {})
    return rig.run(submissions.submit(caller, one, SubmitOptions(**options), retry))["id"]


def submit_copies(rig, caller, count, asked=None, retry=None, **options):
    bulk = Bulk([jobspec(**asked or {})] * count, range(count))
    submissions = rig.runtime.services.submissions
    return rig.run(submissions.submit_bulk(caller, bulk, SubmitOptions(**options), retry))["ids"]


def end(rig, *ids, exit_code=0):
    rig.nodes.end(*map(jobid.decode, ids), exit_code=exit_code)
