// The data, what is selected, and the panels of text. `timeline.js` and `pools.js` follow this file
// in one module. Names come from the snapshot, so they reach the page only as text nodes.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

const samples = data.samples.map(([event, time, live, reserved]) => ({ event, time, live, reserved }));
const failures = data.failures.map(([sample, bytes, stack]) => ({ sample, bytes, stack }));
const spans = data.spans.map(([address, bytes, from, to, pool, expandable]) => (
  { address, bytes, from, to, pool, expandable }
));
const blocks = data.blocks.map(([address, bytes, from, to, pool, stack, state]) => (
  { address, bytes, from, to, pool, stack, state, site: data.stacks[stack][0] }
));
const LIVE = 0;
const STATES = ["live", "freed, and waiting for a stream or a pin", "free, and held by graphs"];
const MAX_ROWS = 200;

// The sites that hold the most, for the longest, get a band and a colour. The rest share the last.
const COLOURS = [
  "#3f7cc4", "#ee8a2f", "#3fa372", "#9a6fc9", "#d9b430", "#d8607f",
  "#38a9b8", "#a06c48", "#8fb23f", "#6a6fd6", "#e79fc0", "#9aa3ae",
];
const OTHER = COLOURS.length - 1;
const bandSites = groups(blocks, (block) => block.site, (block) => block.bytes * (block.to - block.from))
  .slice(0, OTHER).map((group) => group.key);
const bands = data.sites.map(() => OTHER);
bandSites.forEach((site, band) => { bands[site] = band; });

const last = samples.length - 1;
const state = { sample: last, site: null, block: null, from: 0, to: samples.length, zoom: 1 };

/** Changes the state, and redraws. */
function set(change) {
  Object.assign(state, change);
  const present = blocks.filter((block) => isAt(block, state.sample));
  const live = present.filter((block) => block.state === LIVE);
  if (state.block && !isAt(state.block, state.sample)) state.block = null;
  const undrawn = live.reduce((rest, block) => rest - block.bytes, samples[state.sample].live);
  const caveat = undrawn > 0 ? `; ${size(undrawn)} in small blocks is not drawn` : "";
  $("moment").textContent = describeSample(state.sample).replace("\n", ": ") + caveat;
  drawTimeline();
  drawPools(present);
  listSites(live);
  showDetails(live);
}

function listSites(live) {
  const sites = groups(live, (block) => block.site);
  const hadFocus = $("sites").contains(document.activeElement);
  const rows = sites.slice(0, MAX_ROWS).map(({ key: site, total }) => {
    const [line, via] = data.sites[site];
    const swatch = make("i");
    swatch.style.background = COLOURS[bands[site]];
    // Folders would push the line's number out of sight.
    const short = (text) => text.replace(/^\S*\//, "");
    const name = make("span", short(line), make("small", via ? ` via ${short(via)}` : ""));
    const row = make("button", swatch, make("b", size(total)), name);
    row.title = via ? `${line} via ${via}` : line;
    row.ariaPressed = site === state.site;
    row.onclick = () => set({ site: site === state.site ? null : site, block: null });
    return row;
  });
  $("sites").replaceChildren(...rows, ...more(sites.length - MAX_ROWS, "call site"));
  if (!rows.length) $("sites").append(make("p", "Nothing is live."));
  if (hadFocus) rows.find((row) => row.ariaPressed === "true")?.focus();
}

function showDetails(live) {
  const { block, site } = state;
  const failure = failures.find((failure) => failure.sample === state.sample);
  const parts = [];
  if (block) {
    const born = block.from ? `allocated by event ${number(samples[block.from].event)}` : "older than the history";
    const died = block.to <= last ? `freed by event ${number(samples[block.to].event)}` : "never freed";
    const life = block.state === LIVE ? `${born}, ${died}` : STATES[block.state];
    const about = make("p", `${describeBlock(block)}. ${data.pools[block.pool]}; ${life}.`);
    parts.push(make("h2", data.sites[block.site][0]), about, stackList(block.stack));
  } else if (site !== null) {
    const stacks = groups(live.filter((block) => block.site === site), (block) => block.stack);
    parts.push(make("h2", data.sites[site][0]));
    for (const { key, total, items } of stacks.slice(0, 10)) {
      parts.push(make("p", `${size(total)} in ${count(items, "block")}`), stackList(key));
    }
    parts.push(...(stacks.length ? more(stacks.length - 10, "stack") : [make("p", "It holds nothing at this moment.")]));
  }
  if (failure) {
    const title = make("h2", `Out of memory: a request for ${size(failure.bytes)} failed`);
    title.className = "alarm";
    parts.push(title, stackList(failure.stack));
  }
  if (!parts.length) parts.push(make("h2", "Stack"), make("p", "Click a band, a block or a call site."));
  $("details").replaceChildren(...parts);
}

function stackList(stack) {
  const items = data.stacks[stack][1].map((frame) => {
    const [text, isUsers] = data.frames[frame];
    return Object.assign(make("li", text), { className: isUsers ? "own" : "" });
  });
  return items.length ? make("ol", ...items) : make("p", "No stack was recorded.");
}

function describeSample(index) {
  const { event, time, live, reserved } = samples[index];
  const when = index === last ? "At the end" : `After ${count(event, "event")}`;
  const clock = time >= 1e6 ? ` (${(time / 1e6).toFixed(3)} s)` : time ? ` (${time / 1e3} ms)` : "";
  return `${when}${clock}\n${size(live)} live, ${size(reserved)} reserved`;
}

function describeBlock({ bytes, address }) {
  return `${size(bytes)} at 0x${address.toString(16)}`;
}

/** Shows `text` beside the pointer, or nothing if there is none. */
function tip(event, text) {
  const box = Object.assign($("tip"), { hidden: !text, textContent: text });
  if (!text) return;
  box.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 440))}px`;
  box.style.top = `${Math.min(event.clientY + 16, innerHeight - box.offsetHeight)}px`;
}

/** Sizes a canvas for this screen, and returns its context in CSS pixels. */
function context(canvas, width, height) {
  canvas.style.height = `${height}px`;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  return pen;
}

/** Adds up `items` by key. The largest total comes first. */
function groups(items, keyOf, weigh = (item) => item.bytes) {
  const found = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!found.has(key)) found.set(key, { key, total: 0, items: 0 });
    const group = found.get(key);
    group.total += weigh(item);
    group.items += 1;
  }
  return [...found.values()].sort((a, b) => b.total - a.total);
}

function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function size(bytes) {
  const unit = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  return unit ? `${(bytes / 1024 ** unit).toFixed(1)} ${"KMGTPE"[unit - 1]}iB` : `${Math.round(bytes)} B`;
}

function isAt(item, sample) { return item.from <= sample && sample < item.to; }
function theme(name) { return getComputedStyle(document.body).getPropertyValue(`--${name}`); }
function clamp(value, low, high) { return Math.max(low, Math.min(high, value)); }
function number(value) { return value.toLocaleString("en"); }
function count(value, noun) { return `${number(value)} ${noun}${value === 1 ? "" : "s"}`; }
function more(value, noun) { return value > 0 ? [make("p", `and ${count(value, `more ${noun}`)}`)] : []; }

function start() {
  document.title = $("file").textContent = data.file;
  $("about").textContent = [data.identity, count(samples[last].event, "event"), ...data.caveats].join(" · ");
  $("history").hidden = last === 0;
  $("to-failure").hidden = !failures.length;
  const jump = (sample) => () => set({ sample, from: 0, to: samples.length });
  $("to-failure").onclick = jump(failures[0]?.sample);
  $("to-peak").onclick = jump(highest(0, samples.length));
  $("to-end").onclick = jump(last);
  onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => set({});
  listenToTimeline();
  listenToPools();
  set({ sample: failures[0]?.sample ?? last });
}

