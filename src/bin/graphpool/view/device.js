// One device's rows as objects, and what follows from them alone.

const FLAGS = { pinned: 1, graphHeld: 2, lacksStart: 4 };

// The sites that matter most get a band and a colour. The rest share the last.
const COLOURS = [
  "#3f7cc4", "#ee8a2f", "#3fa372", "#9a6fc9", "#d9b430", "#d8607f",
  "#38a9b8", "#a06c48", "#8fb23f", "#6a6fd6", "#e79fc0", "#9aa3ae",
];
const OTHER = COLOURS.length - 1;

function readDevice(rows) {
  const readEvent = ([action, address, bytes, stream, pool, stack, note]) => (
    { action, address, bytes, stream, pool, stack, note }
  );
  const samples = rows.samples.map(([number, time, live, reserved, event]) => (
    { number, time, live, reserved, event: event && readEvent(event) }
  ));
  const failures = rows.failures.map(([sample, bytes, stack]) => ({ sample, bytes, stack }));
  const spans = rows.spans.map(([address, bytes, from, to, pool, stream, expandable, asleep]) => (
    { address, bytes, from, to, pool, stream, expandable, asleep }
  ));
  // A block is there from `from` until `to`, and live until `freed`.
  const blocks = rows.blocks.map(([address, bytes, pool, stream, stack, note, flags, from, freed, to, born, died]) => (
    { address, bytes, pool, stream, stack, note, flags, from, freed, to, born, died, site: rows.stacks[stack][0] }
  ));
  const peak = highest(samples, 0, samples.length);
  const [lines, vias] = [0, 1].map((part) => shorten(rows.sites.map((site) => site[part] ?? "")));
  return {
    ...rows, samples, failures, spans, blocks, peak,
    last: samples.length - 1,
    bandSites: chooseBands(blocks, [peak, ...failures.slice(-1).map((failure) => failure.sample)]),
    sites: rows.sites.map(([line, via], site) => ({ line, via, shortLine: lines[site], shortVia: vias[site] })),
  };
}

/** The largest sites at each of the `moments`, and then those that hold the most for the longest. */
function chooseBands(blocks, moments) {
  const largest = (some, weigh) => groups(some, (block) => block.site, weigh).filter((group) => group.total > 0);
  const atMoments = moments.flatMap((sample) => (
    largest(blocks.filter((block) => isLive(block, sample))).slice(0, Math.floor(8 / moments.length))
  ));
  const overall = largest(blocks, (block) => block.bytes * (block.freed - block.from));
  const chosen = [...new Set([...atMoments, ...overall].map((group) => group.key))].slice(0, OTHER);
  // What lasts longest lies lowest, where it is not shaken by the rest.
  return overall.map((group) => group.key).filter((site) => chosen.includes(site));
}

/** The first of the samples in a range at which the most is live. */
function highest(samples, from, to) {
  let best = from;
  for (let at = from + 1; at < to; at++) if (samples[at].live > samples[best].live) best = at;
  return best;
}

function isLive(block, sample) { return block.from <= sample && sample < block.freed; }

