"""Variables that name directories of the submitter's machine, which this one may lack."""

import contextlib
import os

VARIABLES = "TMPDIR", "XDG_RUNTIME_DIR"


def settle(environment: dict[str, str], job_tmpdir: str) -> None:
    """As the job's user, and in its directory."""
    if (runtime := environment.get("XDG_RUNTIME_DIR")) and not _is_usable(runtime):
        del environment["XDG_RUNTIME_DIR"]
    if not (wanted := environment.get("TMPDIR")) or _is_usable(wanted):
        return
    # It is made, as by Slurm and Flux. But nobody would remove another job's.
    if "/skerry-job-" not in wanted:
        with contextlib.suppress(OSError):
            os.mkdir(wanted, 0o700)  # noqa: PTH102
    if not _is_usable(wanted):
        for name in "TMPDIR", "TMP", "TEMP", "TEMPDIR":
            if environment.get(name) == wanted:
                environment[name] = job_tmpdir


def _is_usable(directory: str) -> bool:
    return os.access(f"{directory}/", os.W_OK | os.X_OK)
