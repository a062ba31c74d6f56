"""TLS for Dask's own ports. Without it, whoever reaches one can run code as the cluster's user."""

import stat
import subprocess
from functools import cache

import dask.config
from distributed.security import Security

from skerry.api.client import Json
from skerry.jobspec.errors import SkerryError

_CONFIG = "distributed.comm.tls."
_ROLES = ("scheduler", "worker", "client")
_OPENSSL = (
    *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
    *("-nodes", "-keyout", "-", "-subj", "/CN=dask-internal", "-days", "3650"),
)
_BEGIN = "-----BEGIN CERTIFICATE-----"


@cache
def own_security() -> Security:
    """A key that only this program and its jobs have."""
    key, certificate = _new_key()
    settings = {"ca-file": certificate}
    for role in _ROLES:
        settings |= {f"{role}.key": key, f"{role}.cert": certificate}
    named = {_CONFIG + name: text for name, text in settings.items()}
    if not dask.config.get(_CONFIG + "ca-file", None):
        dask.config.set(named)  # so that Client(cluster.scheduler_address) connects
    with dask.config.set(named):
        return Security(require_encryption=True)


def _new_key() -> tuple[str, str]:
    try:
        made = Security.temporary()
    except ImportError:
        pass
    else:
        return made.tls_worker_key, made.tls_worker_cert
    try:
        printed = subprocess.run(_OPENSSL, check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise SkerryError(
            "no key can be made for Dask's ports: install `cryptography` or `openssl`, or pass "
            "security=False if all who can reach them may act as you"
        ) from None
    key, begin, rest = printed.partition(_BEGIN)
    return key, begin + rest


def for_job() -> tuple[Json, list[str]]:
    """The files that a job needs for that key, and the lines by which its workers find them.

    Workers get the client's key too, for tasks that submit tasks.
    """
    files, lines = {}, []
    for name in "ca-file", "worker.key", "worker.cert", "client.key", "client.cert":
        text = getattr(own_security(), "tls_" + name.replace("-", "_").replace(".", "_"))
        files[name] = {"mode": stat.S_IFREG | 0o600, "encoding": "utf-8", "data": text}
        variable = "DASK_" + (_CONFIG + name).upper().replace(".", "__").replace("-", "_")
        lines.append(f'export {variable}="$SKERRY_JOB_TMPDIR/{name}"')
    return files, lines
