// Where each node goes in the heat map: in blocks, one for each rack or run of ranks.

const PITCHES = [28, 22, 18, 15, 13, 11, 10, 9, 8, 7, 6];
const LABEL = 16;
const GAP = 12;
const LEAST_RACK = 4; // nodes, on average; smaller racks would be all label
const LEAST_BLOCK_WIDTH = 64;

/** With the largest cells at which it is no higher than `height`, or else the smallest. */
export function layOutHeat(nodes, width, height) {
  const groups = racksOf(nodes) ?? runsOf(nodes, nodes.length <= 640 ? 32 : 128);
  let layout;
  for (const pitch of PITCHES) {
    layout = arrange(groups, pitch, width);
    if (layout.height <= height && layout.blockWidth <= width) break;
  }
  return layout;
}

function arrange(groups, pitch, width) {
  const largest = groups.reduce((most, group) => Math.max(most, group.nodes.length), 1);
  const columns = Math.min(largest, largest > 64 ? 16 : largest % 8 && !(largest % 9) ? 9 : 8);
  const blockWidth = Math.max(columns * pitch, LEAST_BLOCK_WIDTH);
  const across = Math.max(Math.floor((width + GAP) / (blockWidth + GAP)), 1);
  const stride =
    groups.length > across && across > 1 ? (width - blockWidth) / (across - 1) : blockWidth + GAP;
  const cells = [];
  const labels = [];
  let [top, height] = [0, 0];
  groups.forEach((group, index) => {
    if (index && index % across === 0) top = height + GAP / 2;
    const left = Math.floor((index % across) * stride);
    labels.push({ text: group.label, x: left, y: top + LABEL - 5, width: blockWidth });
    group.nodes.forEach((node, place) => {
      const y = top + LABEL + Math.floor(place / columns) * pitch;
      cells.push({ node, x: left + (place % columns) * pitch, y });
      height = Math.max(height, y + pitch);
    });
  });
  return { cells, labels, pitch, side: pitch - (pitch > 12 ? 2 : 1), blockWidth, width, height };
}

export function cellAt({ cells, pitch }, x, y) {
  return cells.find(
    (cell) => x >= cell.x && x < cell.x + pitch && y >= cell.y && y < cell.y + pitch,
  );
}

/** The nearest cell in that direction, across the gaps between blocks. */
export function neighbour({ cells }, from, [dx, dy]) {
  let [best, least] = [from, Infinity];
  for (const cell of cells) {
    const ahead = (cell.x - from.x) * dx + (cell.y - from.y) * dy;
    const distance = ahead + 100 * Math.abs((cell.x - from.x) * dy + (cell.y - from.y) * dx);
    if (ahead > 0 && distance < least) [best, least] = [cell, distance];
  }
  return best;
}

function racksOf(nodes) {
  const racks = new Map();
  for (const node of nodes) {
    if (!racks.has(node.rack))
      racks.set(node.rack, { label: node.rack?.split("/").at(-1) ?? "no rack", nodes: [] });
    racks.get(node.rack).nodes.push(node);
  }
  return racks.size > 1 && racks.size * LEAST_RACK <= nodes.length ? [...racks.values()] : null;
}

function runsOf(nodes, length) {
  return Array.from({ length: Math.ceil(nodes.length / length) }, (_, index) => {
    const run = nodes.slice(index * length, (index + 1) * length);
    return { label: run[0].name, nodes: run };
  });
}
