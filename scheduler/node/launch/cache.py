"""A bounded cache for work that is the same for many launches."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")


def cached(
    function: Callable[[*_Args], _T], size: int, by_id: int, decisive: int | None = None
) -> Callable[[*_Args], _T]:
    """Return the function with a memory of its last `size` results, which must not be changed.

    The first `by_id` arguments are compared by identity. `lru_cache` would hash them, which a
    jobspec does not allow, and which takes an inventory longer than the work that is saved. If
    only the first `decisive` arguments decide the result, the rest are not compared.
    """
    known: dict[object, tuple[_T, object]] = {}

    def call(*args: *_Args) -> _T:
        key = (*map(id, args[:by_id]), *args[by_id:decisive])
        if not (found := known.get(key)):
            # The arguments are held, so that their ids cannot pass to other objects.
            found = known[key] = function(*args), args[:by_id]
            if len(known) > size:
                del known[next(iter(known))]
        return found[0]

    return call
