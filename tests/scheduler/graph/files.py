"""Small cluster files, built the way Flux lays them out."""

import json
import tomllib

from skerry.scheduler.graph import config
from skerry.scheduler.graph.load import load_cluster

GB = 1 << 30

MACHINE_XML = """<?xml version="1.0" encoding="UTF-8"?>
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xf" complete_cpuset="0xf" allowed_cpuset="0xf"
          nodeset="0x1" complete_nodeset="0x1" allowed_nodeset="0x1">
    <object type="NUMANode" os_index="0" cpuset="0xf" nodeset="0x1" local_memory="8589934592"/>
    <object type="Package" os_index="0" cpuset="0xf">
      <object type="Core" os_index="0" cpuset="0x5">
        <object type="PU" os_index="0" cpuset="0x1"/>
        <object type="PU" os_index="2" cpuset="0x4"/>
      </object>
      <object type="Core" os_index="1" cpuset="0xa">
        <object type="PU" os_index="1" cpuset="0x2"/>
        <object type="PU" os_index="3" cpuset="0x8"/>
      </object>
    </object>
  </object>
</topology>
"""


def vertex(kind, number, *children, **metadata):
    return {"type": kind, "id": number, **metadata}, children


def cores(*ids):
    return [vertex("core", core) for core in ids]


def node(name, rank, *children, **metadata):
    return vertex("node", max(rank, 0), *children, name=name, rank=rank, **metadata)


def graph(*children):
    """The JGF of a cluster that holds these vertices."""
    vertices, edges = [], []

    def add(metadata, below, above):
        key = str(len(vertices))
        path = f"{above}/{metadata.get('name', metadata['type'] + str(metadata['id']))}"
        vertices.append({"id": key, "metadata": {**metadata, "paths": {"containment": path}}})
        edges.extend([{"source": key, "target": add(*child, path)} for child in below])
        return key

    add(*vertex("cluster", 0, *children), "")
    return {"graph": {"nodes": vertices, "edges": edges}}


def r_document(nodelist, children_by_ranks, **execution):
    entries = [{"rank": ranks, "children": each} for ranks, each in children_by_ranks.items()]
    return {"version": 1, "execution": {"R_lite": entries, "nodelist": [nodelist], **execution}}


def load(folder, document, **options):
    path = folder / "cluster.json"
    path.write_text(json.dumps(document))
    return load_cluster(path, **options)


def configured(folder, toml, cluster=None, **options):
    return config.apply(cluster, tomllib.loads(toml), folder, **options)


def names(cluster):
    return [each.name for each in cluster.nodes]


def distinct_inventories(cluster):
    return len({id(each.inventory) for each in cluster.nodes})
