"""Reads the shell option `container`."""

import posixpath
from typing import Any

from skerry.jobspec.errors import JobspecError
from skerry.jobspec.model import Container
from skerry.jobspec.paths import check_path
from skerry.jobspec.wording import quote

_REGISTRY = "docker://"


def read_container(written: dict[str, Any], pointer: str) -> Container:
    image, runtime = written["image"], written.get("runtime")
    name = image.removeprefix(_REGISTRY)
    is_file = image.startswith(("/", "./", "../")) or (image.endswith(".sif") and name == image)
    in_registry = not is_file and "://" not in name
    if not name or name.startswith("-") or not name.isprintable() or (in_registry and " " in name):
        raise JobspecError.at(
            f"{pointer}/image",
            f"expected an image such as 'ubuntu:24.04' or './tool.sif', found {quote(image)}",
        )
    if not in_registry and runtime not in (None, "apptainer"):
        raise JobspecError.at(
            f"{pointer}/runtime", f"only apptainer can run the image {quote(image)}"
        )
    mounts = tuple(
        _mount(path, f"{pointer}/mounts/{index}")
        for index, path in enumerate(written.get("mounts", ()))
    )
    return Container(name, in_registry, runtime if in_registry else "apptainer", mounts)


def _mount(path: str, pointer: str) -> str:
    check_path(path, pointer)
    if not path.startswith("/") or not posixpath.normpath(path).strip("/"):
        raise JobspecError.at(
            pointer, f"expected an absolute path other than '/', found {quote(path)}"
        )
    return path
