"""How the map groups nodes."""

from skerry.scheduler.model.cluster import Cluster, Group, Node
from skerry.scheduler.service.page import layout_of
from tests.scheduler.match.build import machine


def test_racks_of_one_name_in_different_rows_stay_apart():
    below = Group("rack", "rack0"), Group("chassis", "chassis0")
    homes = [(Group("row", "a"), *below), (Group("row", "b"), *below), below[1:], ()]
    nodes = (Node(f"n{rank}", rank, machine(), ancestors=home) for rank, home in enumerate(homes))

    assert layout_of(Cluster(nodes))["racks"] == ["a/rack0", "b/rack0", "chassis0", None]
