// The timeline's arithmetic. A run's `left` and `right` are percentages of the width.

const TICK_SECONDS = [60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const DAY = 86400;
const MOST_TICKS = 12;
const SLACK = 0.05; // A job starts a moment before the one that made room for it is recorded as ended.

/** Each run goes in the first lane that is free by then. */
export function lanesOf(runs) {
  const ends = [];
  const bars = runs
    .toSorted((a, b) => a.start - b.start)
    .map((run) => {
      const free = ends.findIndex((end) => end <= run.left + SLACK);
      const lane = free < 0 ? ends.length : free;
      ends[lane] = run.right;
      return { ...run, lane };
    });
  return { bars, lanes: Math.max(ends.length, 1) };
}

/** How much of `kind` is held from each position on. */
export function steps(runs, kind) {
  const changes = runs.flatMap((run) => {
    // The runs that share a bar may have taken turns.
    const atOnce = run.seconds / run.runs / (run.end - run.start);
    const amount = run[kind] * (run.runs > 1 && run.end ? atOnce || 0 : 1);
    return [
      [run.left, amount],
      [run.right, -amount],
    ];
  });
  let held = 0;
  return changes.sort((a, b) => a[0] - b[0]).map(([x, change]) => [x, (held += change)]);
}

/** Round times on the local clock, and no more than there is `room` for. */
export function ticksOf(from, to, room) {
  const least = (to - from) / Math.min(room, MOST_TICKS);
  const step = TICK_SECONDS.find((each) => each >= least) ?? Math.ceil(least / DAY) * DAY;
  const zone = new Date(from * 1000).getTimezoneOffset() * 60;
  const first = Math.ceil((from - zone) / step) * step + zone;
  return Array.from({ length: Math.ceil((to - first) / step) }, (_, index) => first + index * step);
}
