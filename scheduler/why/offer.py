"""What the cluster has in place of what a request wants: for requests that can never fit."""

from collections import Counter
from collections.abc import Iterable

from skerry.jobspec import size
from skerry.jobspec.constraint import Constraint
from skerry.jobspec.model import GpuFilter
from skerry.jobspec.wording import likely, quote
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Gpu
from skerry.scheduler.why import words

_NODE_TYPES = ("node", "socket", "numanode", "core", "gpu", "memory", "mig", "gpu-memory")
_MOST_LISTED = 6
_MOST_CONSTRAINT_CHARACTERS = 120


def unknown_type(cluster: Cluster, resource: str, parent: str) -> str:
    pools = [pool for node in cluster.nodes for pool in node.pools]
    pools += [pool for region in cluster.regions for pool in region.group.pools]
    groups = {region.group.type for region in cluster.regions}
    known = {*_NODE_TYPES, *groups, *(pool.type for pool in pools)}
    if resource in known or resource.startswith("mig-"):
        return f"needs a {quote(resource)} inside a {quote(parent)}, where there is none"
    guess = likely(resource, known)
    hint = f"did you mean {guess!r}?" if guess else f"it has {', '.join(sorted(known))}"
    return f"needs a resource of type {quote(resource)}, which this cluster does not have; {hint}"


def wanted_gpus(wanted: GpuFilter) -> str:
    model = f"model {quote(wanted.model)}" if wanted.model else ""
    memory = f"at least {size.describe(wanted.min_memory)}" if wanted.min_memory else ""
    return f" ({', '.join(filter(None, [model, memory]))})"


def gpu_models(cluster: Cluster) -> str:
    models = {
        (gpu.model or "an unknown model") + f" ({_memory_of(gpu)})": None for gpu in _gpus(cluster)
    }
    return f"the GPUs here are {_listed(list(models))}"


def slices(cluster: Cluster, short_of: str) -> str | None:
    profiles = Counter(piece.profile for gpu in _gpus(cluster) for piece in gpu.slices)
    if not profiles:
        return None
    on_offer = f"the MIG slices on offer are {_listed([f'mig-{name}' for name in profiles])}"
    if short_of == "gpu":
        return f"{on_offer} (ask for one, or start the daemon with --mig-as-gpu)"
    return on_offer


def unshareable_gpus(cluster: Cluster) -> str | None:
    if not any(gpu.exclusive_process for gpu in _gpus(cluster)):
        return None
    return "a GPU in exclusive-process mode is shared only if the daemon is started with --mps"


def constraint_text(constraint: Constraint) -> str:
    """In the language of --requires."""
    text = _expression(constraint)
    if len(text) > _MOST_CONSTRAINT_CHARACTERS:
        return f"{text[:_MOST_CONSTRAINT_CHARACTERS]}..."
    return text


def _expression(constraint: Constraint) -> str:
    if constraint.operator == "properties":
        return " and ".join(name.replace("^", "not ") for name in constraint.values)
    if constraint.operator in ("hostlist", "ranks"):
        prefix = "host" if constraint.operator == "hostlist" else "rank"
        return f"{prefix}:{','.join(constraint.values)}"
    terms = [f"({text})" if " " in text else text for text in map(_expression, constraint.operands)]
    if constraint.operator == "not":
        return f"not {terms[0]}" if len(terms) == 1 else f"not ({' and '.join(terms)})"
    return f" {constraint.operator} ".join(terms)


def _gpus(cluster: Cluster) -> Iterable[Gpu]:
    return (gpu for shape in dict.fromkeys(cluster.shapes) for gpu in shape.inventory.gpus)


def _memory_of(gpu: Gpu) -> str:
    return size.describe(gpu.memory) if gpu.memory else "memory unknown"


def _listed(items: list[str]) -> str:
    more = [f"{len(items) - _MOST_LISTED} more"] if len(items) > _MOST_LISTED else []
    return words.series(items[:_MOST_LISTED] + more)
