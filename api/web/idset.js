// Flux's idsets, such as "0-3,8".

export function ids(text) {
  return (text ? text.split(",") : []).flatMap((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, index) => first + index);
  });
}
