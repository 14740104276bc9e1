// The parts of the page that are text.

const ACTIONS = {
  alloc: "allocated",
  free_requested: "asked to free",
  free_completed: "completed the free of",
  segment_alloc: "reserved a segment of",
  segment_free: "released a segment of",
  segment_map: "mapped",
  segment_unmap: "unmapped",
  annotate: "annotated",
};

/** The findings of `graphpool inspect`, and the way to each failure. */
function showAnswer() {
  const { identity, findings, failures, caveats, samples, last, peak } = device;
  $("devices").selectedIndex = state.device;
  $("about").textContent = [identity, count(samples[last].number, "event"), ...caveats].join(" · ");
  const isOneOfMany = (kind) => kind === "out_of_memory" && failures.length > 1;
  const parts = findings.map(({ kind, summary, details, help }) => make(
    "article",
    styled("alarm", make("h2", isOneOfMany(kind) ? `The last of ${count(failures.length, "failure")} was ${summary}` : capital(summary))),
    make("ul", ...details.map((detail) => make("li", detail))),
    make("p", `Help: ${help}`),
  ));
  const { live, number } = samples[peak];
  const calm = `No finding. The most that was live is ${size(live)}${last ? `, after ${count(number, "event")}` : ""}.`;
  $("findings").replaceChildren(...(parts.length ? parts : [make("h2", calm)]));

  const at = failures.findIndex((failure) => failure.sample === state.sample);
  $("failures").hidden = !failures.length;
  $("failure").textContent = at < 0
    ? `${count(failures.length, "request")} failed`
    : `Failure ${at + 1} of ${failures.length}: a request for ${size(failures[at].bytes)}`;
}

function showMoment(live) {
  const { samples, last } = device;
  const undrawn = live.reduce((rest, block) => rest - block.bytes, samples[state.sample].live);
  const caveat = undrawn > 0 ? `; ${size(undrawn)} in small blocks is not drawn` : "";
  $("history").hidden = last === 0;
  $("moment").textContent = describeSample(state.sample).replace("\n", ": ") + caveat;
  $("event").textContent = describeEvent(state.sample);
}

function describeSample(index) {
  const { number, time, live, reserved } = device.samples[index];
  const when = index === device.last ? "At the end" : `After ${count(number, "event")}`;
  const clock = time >= 1e6 ? ` (${(time / 1e6).toFixed(3)} s)` : time ? ` (${time / 1e3} ms)` : "";
  return `${when}${clock}\n${size(live)} live, ${size(reserved)} reserved`;
}

function describeEvent(index) {
  const { event, number: own } = device.samples[index];
  if (!event) return "Before the first event.";
  const what = {
    oom: `failed to allocate ${size(event.bytes)} on ${device.streams[event.stream]}`,
    snapshot: "took a snapshot",
  }[event.action] ?? `${ACTIONS[event.action]} ${describePlace(event)} ${describeHome(event)}`;
  const passed = own - device.samples[index - 1].number - 1;
  const gap = passed ? ` The page passes over the ${count(passed, "event")} before it.` : "";
  return `Event ${number(own)} ${what}${describeNote(event)}.${gap}`;
}

function describeHome({ stream, pool }) { return `on ${device.streams[stream]}, in ${device.pools[pool]}`; }
function describeNote({ note }) { return device.notes[note] ? `, with the note “${device.notes[note]}”` : ""; }

/** One of the keys of `STATES`. The file tells of pins and sleep only at its end. */
function stateOf(block) {
  if (block.flags & FLAGS.graphHeld) return "graphHeld";
  const isPinned = block.flags & FLAGS.pinned && state.sample === device.last;
  if (isLive(block, state.sample)) return isPinned ? "livePinned" : "live";
  return isPinned ? "pinned" : "pending";
}

const STATES = {
  live: "live",
  livePinned: "live and pinned",
  pinned: "freed but pinned",
  pending: "pending: freed but not yet reusable",
  graphHeld: "free but held by graphs",
};

function isAsleep(address) {
  const holds = (span) => span.asleep && span.address <= address && address < span.address + span.bytes;
  return state.sample === device.last && device.spans.some(holds);
}

function describeBlock(block) {
  const sleep = isAsleep(block.address) ? ", and asleep" : "";
  return `${describePlace(block)} ${describeHome(block)}${describeNote(block)}. It is ${STATES[stateOf(block)]}${sleep}.`;
}

function describeLife({ flags, born, died, freed }) {
  if (flags & FLAGS.graphHeld) return "";
  const unknownStart = flags & FLAGS.lacksStart ? "Its allocation was not recorded" : "It is older than the history";
  const unknownEnd = freed > device.last ? "it is never freed" : "its free was not recorded";
  return `${born ? `Event ${number(born)} allocates it` : unknownStart}, and ${died ? `event ${number(died)} frees it` : unknownEnd}.`;
}

function listSites(live) {
  const sites = groups(live, (block) => block.site);
  const focused = document.activeElement?.dataset.site;
  const shown = sites.filter(({ key }, index) => index < state.rows || key === state.site);
  const rows = shown.map(({ key: site, total }) => {
    const { line, via, shortLine, shortVia } = device.sites[site];
    const swatch = make("i");
    swatch.style.background = colourOf(site);
    const name = make("span", shortLine, make("small", via ? ` via ${shortVia}` : ""));
    const row = make("button", swatch, make("b", size(total)), name);
    row.title = via ? `${line} via ${via}` : line;
    row.dataset.site = site;
    row.ariaPressed = site === state.site;
    row.onclick = () => go({ site: site === state.site ? null : site, block: null });
    return row;
  });
  $("sites").replaceChildren(...(rows.length ? rows : [make("p", "Nothing is live.")]));
  $("more-sites").hidden = shown.length === sites.length;
  $("more-sites").textContent = `Show more of the other ${count(sites.length - shown.length, "call site")}`;
  if (focused) (rows.find((row) => row.dataset.site === focused) ?? $("sites")).focus();
}

function showDetails(live) {
  const { block, site } = state;
  const failure = device.failures.find((failure) => failure.sample === state.sample);
  const { event, number: own } = device.samples[state.sample];
  const parts = [];
  if (block) {
    const about = make("p", `${describeBlock(block)} ${describeLife(block)}`);
    parts.push(make("h2", device.sites[block.site].line), about, stackList(block.stack));
  } else if (site !== null) {
    const stacks = groups(live.filter((block) => block.site === site), (block) => block.stack);
    parts.push(make("h2", device.sites[site].line));
    for (const { key, total, items } of stacks.slice(0, 10)) {
      parts.push(make("p", `${size(total)} in ${count(items, "block")}`), stackList(key));
    }
    parts.push(...(stacks.length ? more(stacks.length - 10, "stack") : [make("p", "It holds nothing at this moment.")]));
  }
  if (failure) {
    parts.push(styled("alarm", make("h2", `The request for ${size(failure.bytes)} that failed`)), stackList(failure.stack));
  }
  if (event && event.action !== "oom") parts.push(make("h2", `The stack of event ${number(own)}`), stackList(event.stack));
  if (!parts.length) parts.push(make("h2", "Stack"), make("p", "Choose a band, a block or a call site."));
  $("details").replaceChildren(...parts);
}

function stackList(stack) {
  const items = device.stacks[stack][1].map((frame) => {
    const [text, isUsers] = device.frames[frame];
    return styled(isUsers ? "own" : "", make("li", text));
  });
  return items.length ? make("ol", ...items) : make("p", "No stack was recorded.");
}

