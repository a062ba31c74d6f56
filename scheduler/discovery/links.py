"""The bandwidth between each pair of GPUs, from what each one is wired to."""

from collections.abc import Mapping

Links = tuple[tuple[int, int], ...]  # (peer, MB/s)


def between(
    count: int, direct: Mapping[tuple[int, int], int], to_switches: Mapping[int, int]
) -> list[Links]:
    """Each GPU's links. A link seen from one end counts for both; all switches form one fabric."""

    def bandwidth(a: int, b: int) -> int:
        wired = max(direct.get((a, b), 0), direct.get((b, a), 0))
        return wired + min(to_switches.get(a, 0), to_switches.get(b, 0))

    return [
        tuple((b, speed) for b in range(count) if a != b and (speed := bandwidth(a, b)) > 0)
        for a in range(count)
    ]
