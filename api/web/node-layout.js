// Where the parts of a node go in its diagram: sockets in a row, each above the GPUs near it.

import { ids } from "./format.js";

const CORE = { width: 22, widest: 50, height: 18, gap: 2 };
const CORES_ACROSS = 36; // over all the NUMA nodes of a row
const GPU = { height: 46, gap: 8 };
const GPU_WIDTHS = [
  [2, 220],
  [4, 116],
  [8, 92],
  [16, 56],
  [Infinity, 40],
]; // by how many there are
const PAD = 7;
const TITLE = 21;
const GAP = 10;
const WIRE_STEP = 9;
const WIDEST = 1000; // Sockets wrap here, unless GPUs hang from them.

export function layOut(node) {
  const sockets = socketsOf(node.topology);
  const domains = sockets.flatMap((socket) => socket.domains);
  const gpus = node.gpus.map((gpu) => locate(gpu, node, sockets));
  const across = Math.min(Math.max(Math.floor(CORES_ACROSS / domains.length), 4), 16);
  let [x, y, bottom] = [0, 0, 0];
  for (const socket of sockets) {
    const own = gpus.filter((gpu) => gpu.socket === socket).sort((a, b) => a.domain - b.domain);
    sizeSocket(socket, across, rowWidth(own));
    if (x && !gpus.length && x + socket.width > WIDEST) [x, y] = [0, bottom + GAP];
    placeSocket(socket, x, y);
    const below = (domain) => own.filter((gpu) => gpu.anchor === domain);
    const fits = (domain) => rowWidth(below(domain)) <= domain.width;
    if (own.every((gpu) => gpu.anchor !== socket) && socket.domains.every(fits)) {
      for (const domain of socket.domains) spread(below(domain), domain.x, domain.width);
    } else spread(own, x, socket.width);
    x += socket.width + GAP;
    bottom = Math.max(bottom, y + socket.height);
  }
  const astray = gpus.filter((gpu) => !gpu.socket);
  const isAllAstray = astray.length === gpus.length;
  spread(astray, isAllAstray ? 0 : x, Math.max(rowWidth(astray), isAllAstray ? x - GAP : 0));

  const trees = [...new Set(gpus.map((gpu) => gpu.anchor))].filter(Boolean).map((anchor) => {
    const hanging = gpus.filter((gpu) => gpu.anchor === anchor).sort((a, b) => a.x - b.x);
    return { anchor, ...pciTree(hanging, 0) };
  });
  const top = bottom + GAP + WIRE_STEP * Math.max(0, ...trees.map((tree) => tree.level + 0.5));
  for (const gpu of gpus) Object.assign(gpu, { y: top, height: GPU.height });
  const wires = trees.flatMap((tree) =>
    wiresOf(tree, top, tree.anchor.y + tree.anchor.height, tree.anchor),
  );
  const width = Math.max(0, ...[...sockets, ...gpus].map((part) => part.x + part.width));
  return { sockets, gpus, wires, width, height: gpus.length ? top + GPU.height : bottom };
}

function socketsOf({ groups, numa_memory }) {
  const sockets = [];
  let id = 0;
  for (const group of groups) {
    const socket = (sockets[group.socket] ??= { id: group.socket, domains: [] });
    let domain = socket.domains.find((each) => each.id === group.numa);
    if (!domain)
      socket.domains.push(
        (domain = { id: group.numa, memory: numa_memory[group.numa], cores: [] }),
      );
    domain.cores.push(...group.cores.map((cpus) => ({ id: id++, cpus, cpu: parseInt(cpus) })));
  }
  return sockets.filter(Boolean);
}

/** A GPU hangs from the NUMA node or the socket that has all of its near cores. */
function locate(gpu, node, sockets) {
  const near = new Set(ids(gpu.near_cores));
  const isNear = (domain) => domain.cores.some((core) => near.has(core.id));
  const nearSockets = sockets.filter((socket) => socket.domains.some(isNear));
  const socket =
    sockets.length === 1 ? sockets[0] : nearSockets.length === 1 ? nearSockets[0] : null;
  const domains = socket?.domains.filter(isNear) ?? [];
  const anchor = domains.length === 1 && socket.domains.length > 1 ? domains[0] : socket;
  const slices = node.mig.filter((slice) => slice.gpu === gpu.id);
  const [, usual] = GPU_WIDTHS.find(([most]) => node.gpus.length <= most);
  const width = gpu.mig_mode ? Math.max(usual, 20 * slices.length + 6) : usual;
  return { gpu, slices, socket, anchor, domain: domains[0]?.id ?? 0, width };
}

function rowWidth(gpus) {
  return gpus.reduce((sum, gpu) => sum + gpu.width + GPU.gap, -GPU.gap);
}

function spread(gpus, x, width) {
  const spare = (width - rowWidth(gpus)) / gpus.length;
  for (const gpu of gpus) {
    gpu.x = x + spare / 2;
    x += gpu.width + GPU.gap + spare;
  }
}

/** A socket with one NUMA node is one box; with more, they are boxes within it. */
function sizeSocket(socket, across, leastWidth) {
  const { domains } = socket;
  socket.inset = domains.length > 1 ? PAD : 0;
  const rim = socket.inset * (domains.length + 1);
  for (const domain of domains) {
    const least = Math.max((leastWidth - rim) / domains.length, socket.inset ? 104 : 170);
    domain.rows = Math.ceil(domain.cores.length / across);
    domain.columns = Math.ceil(domain.cores.length / domain.rows);
    domain.width = Math.max(least, domain.columns * (CORE.width + CORE.gap) - CORE.gap + 2 * PAD);
    domain.height = TITLE + domain.rows * (CORE.height + CORE.gap) - CORE.gap + PAD;
  }
  socket.width = domains.reduce((sum, domain) => sum + domain.width, rim);
  socket.height =
    Math.max(...domains.map((domain) => domain.height)) + (socket.inset && TITLE + PAD);
}

function placeSocket(socket, x, y) {
  Object.assign(socket, { x, y });
  for (const domain of socket.domains) {
    Object.assign(domain, { x: x + socket.inset, y: y + (socket.inset && TITLE) });
    const pitch = Math.min((domain.width - 2 * PAD + CORE.gap) / domain.columns, CORE.widest);
    domain.cores.forEach((core, index) => {
      core.x = domain.x + PAD + (index % domain.columns) * pitch;
      core.y = domain.y + TITLE + Math.floor(index / domain.columns) * (CORE.height + CORE.gap);
      Object.assign(core, { width: pitch - CORE.gap, height: CORE.height });
    });
    x = domain.x + domain.width;
  }
}

/** GPUs that share PCI bridges are joined below those that share fewer. */
function pciTree(gpus, depth) {
  if (gpus.length === 1) return { x: gpus[0].x + gpus[0].width / 2, level: 0, branches: [] };
  const bridge = ({ gpu }) => gpu.pci_bridges[depth] ?? `alone ${gpu.id}`;
  const groups = [...new Set(gpus.map(bridge))].map((name) =>
    gpus.filter((gpu) => bridge(gpu) === name),
  );
  if (groups.length === 1) return pciTree(gpus, depth + 1);
  const branches = groups.map((group) => pciTree(group, depth + 1));
  const xs = branches.map((branch) => branch.x);
  const level = 1 + Math.max(...branches.map((branch) => branch.level));
  const x = (Math.min(...xs) + Math.max(...xs)) / 2;
  return { x, level, branches, bridge: gpus[0].gpu.pci_bridges[depth - 1] };
}

function wiresOf(tree, gpuTop, upTo, parent) {
  const y = gpuTop - tree.level * WIRE_STEP;
  if (!tree.bridge && tree.branches.length && parent.width) {
    return tree.branches.flatMap((branch) => wiresOf(branch, gpuTop, upTo, parent)); // They share nothing.
  }
  const x = parent.width
    ? Math.min(Math.max(tree.x, parent.x + PAD), parent.x + parent.width - PAD)
    : parent.x;
  const path = parent.width
    ? `M${tree.x} ${y}V${upTo + PAD + 4}H${x}V${upTo}`
    : `M${tree.x} ${y}V${upTo}H${x}`;
  const below = tree.branches.flatMap((branch) => wiresOf(branch, gpuTop, y, { x: tree.x }));
  return [...below, { path, x: tree.x, y, bridge: tree.bridge }];
}
