"""Becoming a job's user. There is no way back, so only a fork of the shepherd does it."""

import grp
import os
import pwd

from .failure import LaunchError

_NO_GROUP = 65534  # for a uid that has no account


def group_id(name: str, uid: int | None) -> int | None:
    """If the user's job may have that group as its own."""
    try:
        gid = grp.getgrnam(name).gr_gid
        if os.geteuid():
            return gid if gid == os.getegid() else None
        account = pwd.getpwuid(uid or 0)
    except KeyError:
        return None
    return gid if not uid or gid in os.getgrouplist(account.pw_name, account.pw_gid) else None


def become(uid: int | None, gid: int | None = None) -> None:
    if uid is None or uid == os.geteuid():
        if gid is not None:
            os.setgid(gid)
        return
    try:
        try:
            account = pwd.getpwuid(uid)
        except KeyError:
            os.setgroups([])
            os.setgid(_NO_GROUP)
        else:
            os.initgroups(account.pw_name, account.pw_gid)
            os.setgid(account.pw_gid if gid is None else gid)
        os.setuid(uid)
    except OSError as error:
        raise LaunchError(f"cannot become user {uid}: {error.strerror}") from error
