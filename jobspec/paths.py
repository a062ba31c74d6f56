"""Checks on the paths in a jobspec, so that the kernel can take them."""

from skerry.jobspec import limits
from skerry.jobspec.errors import JobspecError


def check_path(path: str, pointer: str) -> None:
    if not path:
        raise JobspecError.at(pointer, "the path is empty")
    encoded = path.encode()
    if len(encoded) <= limits.PATH_COMPONENT_BYTES:
        return
    longest_name = max(map(len, encoded.split(b"/")))
    if len(encoded) > limits.PATH_BYTES or longest_name > limits.PATH_COMPONENT_BYTES:
        raise JobspecError.at(
            pointer,
            f"a path may have {limits.PATH_BYTES} bytes, and each name in it "
            f"{limits.PATH_COMPONENT_BYTES}",
        )
