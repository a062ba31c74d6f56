// The whole cluster, or a nested instance, in a few numbers for each node.

import { get } from "./api.js";
import { count, joined } from "./format.js";

export async function readCluster(instance, before) {
  const reply = await get("ui/map", { instance, known: before?.layout.digest });
  const layout = reply.layout ? unpacked(reply.layout) : before.layout;
  const used = { cores: 0, gpus: 0, slices: 0 };
  const held = new Map();
  for (const [rank, cores, gpus, slices, oldest] of reply.held) {
    held.set(rank, { cores, gpus, slices, job: reply.jobs[oldest], user: reply.users[oldest] });
    used.cores += cores;
    used.gpus += gpus;
    used.slices += slices;
  }
  return { ...reply, layout, held, used, clockOffset: reply.now - Date.now() / 1000 };
}

/** "up", "head", "degraded", "drained" or "down", and why. */
export function conditionOf(cluster, node) {
  return cluster.trouble[node.rank] ?? (node.cores ? ["up"] : ["head", "it runs no jobs"]);
}

export function describeNode(cluster, node) {
  const held = cluster.held.get(node.rank);
  const [condition, why] = conditionOf(cluster, node);
  const part = (kind, noun) => node[kind] && `${held?.[kind] ?? 0} of ${count(node[kind], noun)}`;
  const use = joined([part("cores", "core"), part("gpus", "GPU"), part("slices", "slice")], ", ");
  return [
    joined([node.name, node.rack]),
    why && `${condition}: ${why}`,
    use && `${use} in use`,
    held && `oldest job: ${held.job} (${held.user})`,
    node.hasExclusions && "has excluded parts",
  ].filter(Boolean);
}

function unpacked({ digest, names, racks, kind, kinds }) {
  const total = { cores: 0, gpus: 0, slices: 0 };
  const nodes = names.flatMap((name, rank) => {
    const [cores, gpus, slices, hasExclusions] = kinds[kind[rank]];
    total.cores += cores;
    total.gpus += gpus;
    total.slices += slices;
    return name === null
      ? []
      : { name, rank, rack: racks[rank], cores, gpus, slices, hasExclusions };
  });
  return { digest, nodes, total, byName: new Map(nodes.map((node) => [node.name, node])) };
}
