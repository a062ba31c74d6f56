"""Telling when a node's other jobs have made a placement worse, so that `pack` can look further."""

from functools import lru_cache

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.layout import Layout
from skerry.scheduler.match.load import Load
from skerry.scheduler.match.placement import Placement, place
from skerry.scheduler.match.selection import beside, link_cost
from skerry.scheduler.match.shortfall import Shortfall


class Strained(Placement):
    """More scattered, or on slower links, than the same load would be on the empty node."""

    __slots__ = ()


def place_and_judge(load: Load, stock: FreeResources) -> Placement | Shortfall:
    placement = place(load, stock)
    if isinstance(placement, Shortfall) or load.ranges or stock.idle:
        return placement
    scatter, speed = _quality(stock.layout, placement)
    least_scatter, best_speed = _at_best(load, stock.layout)
    return Strained._make(placement) if scatter > least_scatter or speed < best_speed else placement


@lru_cache(maxsize=4096)
def _at_best(load: Load, layout: Layout) -> tuple[int, int]:
    placement = place(load, FreeResources.unused(layout))
    return _quality(layout, placement) if isinstance(placement, Placement) else (0, 0)


def _quality(layout: Layout, placement: Placement) -> tuple[int, int]:
    """Over all slots: the domains touched, and one more for straying; and the slowest links."""
    scatter = speed = 0
    for _, cores, gpus, slices in placement.slots:
        if gpus or slices:
            near, slowest = _reach(layout, gpus | layout.gpus_under(slices) if slices else gpus)
            scatter += bool(cores & ~near)
            speed += slowest
            cores |= near
        for level in layout.levels:
            for domain in level:
                if cores & domain.cores:
                    scatter += 1
    return scatter, speed


@lru_cache(maxsize=4096)
def _reach(layout: Layout, gpus: int) -> tuple[int, int]:
    """The cores near these GPUs, and the slowest link between them."""
    return beside(layout, gpus), -link_cost(layout, mask_ids(gpus))[0]
