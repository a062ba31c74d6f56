"""Resolving count ranges: all must be met at their least, and then each grows in turn."""

from collections.abc import Callable, Iterator

from skerry.jobspec.count import Count
from skerry.scheduler.match.need import Need

Needs = tuple[Need, ...]
Path = tuple[int, ...]


def ranges_in(needs: Needs) -> Iterator[Path]:
    """Innermost first, as Fluxion resolves them."""
    for position, need in enumerate(needs):
        yield from ((position, *path) for path in ranges_in(need.children))
        if need.count.min != need.count.max:
            yield (position,)


def at(needs: Needs, path: Path) -> Need:
    need = needs[path[0]]
    return at(need.children, path[1:]) if path[1:] else need


def at_least(needs: Needs) -> Needs:
    """With every range fixed at its least."""
    return tuple(n.times(n.count.min)._replace(children=at_least(n.children)) for n in needs)


def with_count(needs: Needs, path: Path, count: Count) -> Needs:
    position, need = path[0], needs[path[0]]
    if path[1:]:
        need = need._replace(children=with_count(need.children, path[1:], count))
    else:
        need = need._replace(count=count)
    return (*needs[:position], need, *needs[position + 1 :])


def grow(needs: Needs, path: Path, fits: Callable[[Needs], bool]) -> Needs:
    """Raises the least of one range to the largest count that fits. The least must fit already."""
    count = at(needs, path).count

    def raised(limit: int) -> Needs:
        return with_count(needs, path, count._replace(min=count.largest(limit)))

    good, bad = count.min, None
    while good != count.max and bad != good + 1:
        if bad is None:
            trial = good * 2 if count.max is None else min(good * 2, count.max)
        else:
            trial = (good + bad) // 2
        if count.largest(trial) == count.largest(good) or fits(at_least(raised(trial))):
            good = trial
        else:
            bad = trial
    return raised(good)
