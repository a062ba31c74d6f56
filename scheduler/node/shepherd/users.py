"""Becoming a job's user. There is no way back, so only a fork of the shepherd does it."""

import os
import pwd

from .failure import LaunchError

_NO_GROUP = 65534  # for a uid that has no account


def become(uid: int | None) -> None:
    if uid is None or uid == os.geteuid():
        return
    try:
        try:
            account = pwd.getpwuid(uid)
        except KeyError:
            os.setgroups([])
            os.setgid(_NO_GROUP)
        else:
            os.initgroups(account.pw_name, account.pw_gid)
            os.setgid(account.pw_gid)
        os.setuid(uid)
    except OSError as error:
        raise LaunchError(f"cannot become user {uid}: {error.strerror}") from error
