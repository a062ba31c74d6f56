"""The account that runs a user's jobs on this node."""

import grp
import os
import pwd
from functools import cache

from skerry.jobspec.model import Jobspec


def other_user(uid: int) -> int | None:
    """Return the uid to run a user's job as, unless that is the daemon's own."""
    return uid if uid and not os.geteuid() else None


def other_group(jobspec: Jobspec, uid: int) -> str | None:
    """Return the group to run a job with, unless it would have that anyway."""
    name = jobspec.shell.group
    return name if name and (other_user(uid) or name != _own_group()) else None


@cache
def _own_group() -> str:
    try:
        return grp.getgrgid(os.getegid()).gr_name
    except KeyError:
        return ""


def working_directory(jobspec: Jobspec, uid: int) -> str:
    return jobspec.cwd or account(uid)[1]


@cache
def account(uid: int) -> tuple[str, str]:
    """Return the name and home of the account that runs the user's jobs."""
    if os.geteuid():  # only root runs jobs as others
        uid = os.geteuid()
    try:
        entry = pwd.getpwuid(uid)
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:  # as is common in a container
        name, home = str(uid), ""
    # A service account may have no home but the one that its daemon was given.
    given = os.environ.get("HOME", "")
    if home in ("", "/nonexistent") and uid == os.geteuid() and given.startswith("/"):
        home = given
    return name, home or "/"
