// Numbers, sizes, times and idsets, to and from the text that people read.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const MINUTE = new Intl.DateTimeFormat(undefined, CLOCK);
const SECOND = new Intl.DateTimeFormat(undefined, { ...CLOCK, second: "2-digit" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];

export const number = NUMBER.format;

export function count(amount, noun) {
  return `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** Binary, as everywhere in Skerry. */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  const amount = bytes / 1024 ** power;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))} ${" KMGTP"[power].trim()}B`;
}

/** Its two largest units, such as "2h 5m". */
export function span(seconds) {
  if (seconds < 1) return `${Number(Math.max(seconds, 0).toFixed(2))}s`;
  const index = UNITS.findIndex(([, length]) => seconds >= length);
  const [[unit, length], smaller] = UNITS.slice(index);
  const rest = smaller && Math.floor((seconds % length) / smaller[1]);
  return `${Math.floor(seconds / length)}${unit}${rest ? ` ${rest}${smaller[0]}` : ""}`;
}

export function day(time) {
  return DAY.format(time * 1000);
}

export function clock(time, { seconds = true } = {}) {
  return (seconds ? SECOND : MINUTE).format(time * 1000);
}

/** With its day, unless that is today. */
export function moment(time) {
  const isToday = new Date(time * 1000).toDateString() === new Date().toDateString();
  return isToday ? clock(time) : `${day(time)}, ${clock(time, { seconds: false })}`;
}

export function sentence(text) {
  return /^(it|its|the|this|needs|a|an|there|only|no|expected) /.test(text)
    ? text[0].toUpperCase() + text.slice(1)
    : text; // It may begin with a name, whose case matters.
}

export function joined(parts, separator = " · ") {
  return parts.filter(Boolean).join(separator);
}

/** The numbers in one of Flux's idsets, such as "0-3,8". */
export function ids(text) {
  return (text ? text.split(",") : []).flatMap((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, index) => first + index);
  });
}
