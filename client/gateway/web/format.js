// Numbers and names as people write them.

const UNITS = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];

export function bytes(size) {
  const [unit, scale] = UNITS.find(([, scale]) => size >= scale) ?? ["B", 1];
  return `${Number((size / scale).toPrecision(3))} ${unit}`;
}

export const number = (value) => value.toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const duration = (seconds) => (seconds < 100 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`);

export const layers = ([start, end]) => (end - start === 1 ? `layer ${start}` : `layers ${start}–${end - 1}`);

/** A model without its owner or its folder. */
export const shortName = (id) => id.split(/[/\\]/).findLast(Boolean) ?? id;

/** A model's short name, or its whole id if another of these models has the same. */
export function nameAmong(id, models) {
  const isShared = models.some((other) => other.id !== id && shortName(other.id) === shortName(id));
  return isShared ? id : shortName(id);
}

/** Whichever of these facts are known, on one line. */
export const facts = (...known) => known.filter(Boolean).join(" · ");
