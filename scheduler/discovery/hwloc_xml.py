"""The syntax of hwloc's XML, versions 1 to 3: objects, bitmaps and distance matrices."""

from collections.abc import Iterator
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from skerry.jobspec.limits import CPU_NUMBER
from skerry.scheduler.discovery.hardware import DiscoveryError

_VERSIONS = ("1", "2", "3")
_MAX_DEPTH = 100  # real machines reach about 20
_MAX_BITMAP_WORDS = (CPU_NUMBER + 1) // 32
_MAX_AMOUNT = 1 << 50  # sums of these, in bytes, must fit 64 bits
_ALL_HIGHER_BITS = "0xf...f"


class Placed(NamedTuple):
    element: Element
    ancestors: tuple[Element, ...]  # nearest first


def parse(data: bytes) -> Element:
    """The <topology> element."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = _refuse_entity
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise DiscoveryError(f"the topology is broken or truncated XML: {error}") from None
    topology = builder.close()
    if topology.tag != "topology" or topology.find("object") is None:
        raise DiscoveryError(
            "the topology is XML, but not hwloc's, which has an <object> in a <topology>; "
            "record one with `lstopo --disallowed --of xml`"
        )
    version = topology.get("version", "1")
    if version.partition(".")[0] not in _VERSIONS:
        raise DiscoveryError(f"the topology is hwloc XML version {version!r}; Skerry reads 1 to 3")
    return topology


def _refuse_entity(*_: object) -> NoReturn:
    raise DiscoveryError("the topology declares XML entities, which hwloc never writes")


def objects(parent: Element, ancestors: tuple[Element, ...] = ()) -> Iterator[Placed]:
    """Every object, in document order."""
    if len(ancestors) > _MAX_DEPTH:
        raise ValueError(f"objects are nested more than {_MAX_DEPTH} deep")
    for element in parent.findall("object"):
        yield Placed(element, ancestors)
        yield from objects(element, (element, *ancestors))


def required(element: Element, attribute: str) -> str:
    value = element.get(attribute)
    if value is None:
        raise ValueError(f"a {element.get('type', element.tag)!r} object has no {attribute}")
    return value


def infos(element: Element) -> dict[str, str]:
    """Values are made safe to print."""
    return {
        info.get("name", ""): "".join(filter(str.isprintable, info.get("value", "")))
        for info in element.findall("info")
    }


def amount(text: str, limit: int = _MAX_AMOUNT) -> int:
    value = int(text)
    if not 0 <= value <= limit:
        raise ValueError(f"{value} is not between 0 and {limit}")
    return value


def bitmap(element: Element, attribute: str, default: int = 0) -> int:
    """A set as a mask, which is negative if the set is infinite."""
    text = element.get(attribute)
    if text is None:
        return default
    words = text.split(",")
    if len(words) > _MAX_BITMAP_WORDS:
        raise ValueError(f"a {attribute} has more than {_MAX_BITMAP_WORDS * 32} bits")
    mask = 0
    for word in words:
        mask = -1 if word == _ALL_HIGHER_BITS else mask << 32 | int(word or "0", 16)
    return mask


def distances(topology: Element, name: str) -> Iterator[tuple[str, str, int]]:
    """(from, to, value) for each entry of the matrices of that name; objects by gp_index."""
    for matrix in topology:
        if matrix.tag.startswith("distances2") and matrix.get("name") == name:
            indexes = [word.rpartition(":")[2] for word in _words(matrix, "indexes")]
            values = _words(matrix, "u64values")
            if len(values) != len(indexes) ** 2:
                raise ValueError(f"{name} has {len(values)} values for {len(indexes)} objects")
            for position, value in enumerate(values):
                row, column = divmod(position, len(indexes))
                yield indexes[row], indexes[column], amount(value)


def _words(matrix: Element, tag: str) -> list[str]:
    return [word for part in matrix.findall(tag) for word in (part.text or "").split()]
