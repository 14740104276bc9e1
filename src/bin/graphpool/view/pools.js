// The segments of each pool and stream at the selected moment, end to end in order of address, wrapped like text.

const MAP = { line: 22, gap: 3, maxLines: 400, maxPools: 64 };
/** The blocks on the map, in the order in which they are drawn. */
let mapped = [];
/** Where the selected block was last drawn. */
let selectedPlace = null;

function drawPools(present) {
  const all = [...Map.groupBy(segmentsWith(present), ({ pool, stream }) => `${pool} ${stream}`).values()];
  const pools = all.map((segments) => ({ segments, bytes: segments.reduce((sum, { bytes }) => sum + bytes, 0) }));
  const width = $("pools").clientWidth;
  const largest = pools.sort((a, b) => b.bytes - a.bytes).slice(0, MAP.maxPools);
  mapped = largest.flatMap(({ segments }) => segments.flatMap((segment) => segment.blocks));
  const parts = largest.flatMap((pool) => drawPool(pool, width));
  $("pools").replaceChildren(...parts, ...more(pools.length - MAP.maxPools, "pool"));
  if (!parts.length) $("pools").append(make("p", "Nothing is reserved."));
}

/** The segments at the selected moment, each with its blocks. Both come in order of address. */
function segmentsWith(present) {
  const segments = [];
  for (const span of device.spans.filter((span) => isAt(span, state.sample))) {
    const before = segments.at(-1);
    const asleep = span.asleep && state.sample === device.last;
    const isAlike = before?.pool === span.pool && before.stream === span.stream && before.asleep === asleep;
    const joins = isAlike && before.expandable && span.expandable;
    if (joins && before.address + before.bytes === span.address) before.bytes += span.bytes;
    else segments.push({ ...span, asleep, blocks: [] });
  }
  let at = 0;
  for (const block of present) {
    while (at < segments.length && segments[at].address + segments[at].bytes <= block.address) at++;
    if (segments[at]?.address <= block.address) segments[at].blocks.push(block);
  }
  return segments;
}

/** Lines over a piece of the map, so that its state does not rest on colour: `\`, `/`, `-` or `|`. */
function hatching(pen, direction) {
  const tile = Object.assign(make("canvas"), { width: 6, height: 6 });
  const lines = Object.assign(tile.getContext("2d"), { strokeStyle: theme("ink") });
  const [x, y, toX, toY] = { "\\": [0, 0, 6, 6], "/": [0, 6, 6, 0], "-": [0, 2.5, 6, 2.5], "|": [2.5, 0, 2.5, 6] }[direction];
  lines.moveTo(x, y);
  lines.lineTo(toX, toY);
  lines.stroke();
  return pen.createPattern(tile, "repeat");
}

/** The totals of a pool's states, in words. */
function describePool(segments, bytes) {
  const states = groups(segments.flatMap((segment) => segment.blocks), stateOf);
  const asleep = segments.reduce((sum, segment) => sum + (segment.asleep ? segment.bytes : 0), 0);
  return [
    `${size(bytes)} in ${count(segments.length, "segment")}`,
    ...states.map(({ key, total }) => `${size(total)} ${STATES[key]}`),
    ...(asleep ? [`${size(asleep)} asleep`] : []),
  ].join(" · ");
}

function drawPool({ segments, bytes }, width) {
  const own = segments.flatMap((segment) => segment.blocks);
  const lines = Math.min(clamp(Math.ceil(Math.sqrt(own.length) / 2), 1, 12) * state.zoom, MAP.maxLines);
  // Positions run along all the lines as if they were one.
  const gap = Math.min(MAP.gap, (lines * width) / segments.length / 4);
  const scale = (lines * width - gap * (segments.length - 1)) / bytes;
  const canvas = make("canvas");
  const pen = context(canvas, width, lines * (MAP.line + MAP.gap));
  const paint = (start, length, draw) => {
    for (let line = Math.floor(start / width); line < lines && line * width < start + length; line++) {
      const [left, right] = [start, start + length].map((at) => clamp(at - line * width, 0, width));
      draw.call(pen, left, line * (MAP.line + MAP.gap) + 1, right - left, MAP.line);
    }
  };

  const [free, dim] = [theme("free"), theme("dim")];
  const [pins, pending, graphHeld, sleep] = ["\\", "/", "|", "-"].map((direction) => hatching(pen, direction));
  const patterns = { livePinned: pins, pinned: pins, pending, graphHeld };
  const pieces = [];
  let start = 0;
  for (const segment of segments) {
    Object.assign(pen, { fillStyle: free, globalAlpha: 1 });
    paint(start, segment.bytes * scale, pen.fillRect);
    pieces.push({ start, length: segment.bytes * scale, segment });
    for (const block of segment.blocks) {
      const piece = { start: start + (block.address - segment.address) * scale, length: block.bytes * scale, block };
      const isLit = isLive(block, state.sample) && (state.site === null || block.site === state.site);
      pen.globalAlpha = isLit ? 1 : 0.3;
      for (const fill of [isLit ? colourOf(block.site) : dim, patterns[stateOf(block)]].filter(Boolean)) {
        pen.fillStyle = fill;
        // Neighbours of one colour need a seam, and the smallest blocks a pixel.
        paint(piece.start, piece.length > 3 ? piece.length - 1 : Math.max(piece.length, 1), pen.fillRect);
        pen.globalAlpha = 0.7;
      }
      pieces.push(piece);
    }
    Object.assign(pen, { fillStyle: sleep, globalAlpha: 0.7 });
    if (segment.asleep) paint(start, segment.bytes * scale, pen.fillRect);
    start += segment.bytes * scale + gap;
  }
  const chosen = pieces.find((piece) => state.block && piece.block === state.block);
  Object.assign(pen, { strokeStyle: theme("ink"), lineWidth: 2, globalAlpha: 1 });
  if (chosen) paint(chosen.start, Math.max(chosen.length - 1, 1), pen.strokeRect);
  if (chosen) selectedPlace = { canvas, top: Math.floor(chosen.start / width) * (MAP.line + MAP.gap) };

  const pieceAt = (event) => {
    const at = Math.floor(event.offsetY / (MAP.line + MAP.gap)) * width + event.offsetX;
    return pieces.findLast(({ start, length }) => start - 1 <= at && at <= start + Math.max(length, 1)) ?? {};
  };
  canvas.onpointermove = (event) => {
    const { block, segment } = pieceAt(event);
    const vacant = segment && `Free${segment.asleep ? " and asleep" : ""}, in a segment of ${describePlace(segment)}`;
    tip(event, block ? `${device.sites[block.site].line}\n${describeBlock(block)}` : vacant);
  };
  canvas.onclick = (event) => go(selection(pieceAt(event).block));
  const title = `${capital(device.pools[segments[0].pool])}, on ${device.streams[segments[0].stream]}`;
  return [make("h3", title, make("small", ` · ${describePool(segments, bytes)}`)), canvas];
}

function selection(block = null) { return { block, site: block?.site ?? null }; }

/** Selects the block that is so many `steps` along the map, going round at the ends. */
function selectNeighbour(steps) {
  const at = mapped.indexOf(state.block);
  if (at < 0) go(selection(mapped.find((block) => block.site === state.site) ?? mapped.at(steps > 0 ? 0 : -1)));
  else set(selection(mapped.at((at + steps) % mapped.length)));
  if (!state.block || !selectedPlace) return;
  const top = selectedPlace.canvas.getBoundingClientRect().top + selectedPlace.top;
  scrollBy(0, top - clamp(top, MAP.line, innerHeight - 2 * MAP.line));
}

function listenToPools() {
  const zoom = (factor) => () => go({ zoom: clamp(state.zoom * factor, 1, 256) });
  $("pools").onpointerout = (event) => tip(event, "");
  $("smaller").onclick = zoom(0.5);
  $("larger").onclick = zoom(2);
  onKeys($("pools"), {
    ArrowLeft: () => selectNeighbour(-1),
    ArrowRight: () => selectNeighbour(1),
    "+": zoom(2),
    "=": zoom(2),
    "-": zoom(0.5),
  });
}
