// Each pool's segments at the selected moment, end to end in order of address, wrapped like text.

const MAP = { line: 22, gap: 3, maxLines: 400, maxPools: 64 };

function drawPools(present) {
  const pools = new Map();
  for (const segment of segmentsWith(present)) {
    if (!pools.has(segment.pool)) pools.set(segment.pool, { pool: segment.pool, segments: [], bytes: 0 });
    const entry = pools.get(segment.pool);
    entry.segments.push(segment);
    entry.bytes += segment.bytes;
  }
  const width = $("pools").clientWidth;
  const largest = [...pools.values()].sort((a, b) => b.bytes - a.bytes).slice(0, MAP.maxPools);
  const parts = largest.flatMap((pool) => drawPool(pool, width));
  $("pools").replaceChildren(...parts, ...more(pools.size - MAP.maxPools, "pool"));
  if (!parts.length) $("pools").append(make("p", "Nothing is reserved."));
}

/** The segments at the selected moment, each with its blocks. Both come in order of address. */
function segmentsWith(present) {
  const segments = [];
  for (const span of spans.filter((span) => isAt(span, state.sample))) {
    const before = segments.at(-1);
    const joins = before?.expandable && span.expandable && before.pool === span.pool;
    if (joins && before.address + before.bytes === span.address) before.bytes += span.bytes;
    else segments.push({ ...span, blocks: [] });
  }
  let at = 0;
  for (const block of present) {
    while (at < segments.length && segments[at].address + segments[at].bytes <= block.address) at++;
    if (segments[at]?.address <= block.address) segments[at].blocks.push(block);
  }
  return segments;
}

function drawPool({ pool, segments, bytes }, width) {
  const own = segments.flatMap((segment) => segment.blocks);
  const live = own.reduce((sum, block) => sum + (block.state === LIVE ? block.bytes : 0), 0);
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
  const pieces = [];
  let start = 0;
  for (const segment of segments) {
    Object.assign(pen, { fillStyle: free, globalAlpha: 1 });
    paint(start, segment.bytes * scale, pen.fillRect);
    pieces.push({ start, length: segment.bytes * scale, segment });
    for (const block of segment.blocks) {
      const piece = { start: start + (block.address - segment.address) * scale, length: block.bytes * scale, block };
      const isLit = block.state === LIVE && (state.site === null || block.site === state.site);
      pen.fillStyle = block.state === LIVE ? COLOURS[bands[block.site]] : dim;
      pen.globalAlpha = isLit ? 1 : 0.35;
      // Neighbours of one colour need a seam, and the smallest blocks a pixel.
      paint(piece.start, piece.length > 3 ? piece.length - 1 : Math.max(piece.length, 1), pen.fillRect);
      pieces.push(piece);
    }
    start += segment.bytes * scale + gap;
  }
  const chosen = pieces.find((piece) => state.block && piece.block === state.block);
  Object.assign(pen, { strokeStyle: theme("ink"), lineWidth: 2, globalAlpha: 1 });
  if (chosen) paint(chosen.start, Math.max(chosen.length - 1, 1), pen.strokeRect);

  const pieceAt = (event) => {
    const at = Math.floor(event.offsetY / (MAP.line + MAP.gap)) * width + event.offsetX;
    return pieces.findLast(({ start, length }) => start - 1 <= at && at <= start + Math.max(length, 1)) ?? {};
  };
  canvas.onpointermove = (event) => {
    const { block, segment } = pieceAt(event);
    const owner = block && (block.state === LIVE ? data.sites[block.site][0] : STATES[block.state]);
    tip(event, block ? `${owner}\n${describeBlock(block)}` : segment && `Free, in a segment of ${describeBlock(segment)}`);
  };
  canvas.onclick = (event) => {
    const { block = null } = pieceAt(event);
    set({ block, site: block?.site ?? null });
  };
  const totals = ` ${size(live)} live of ${size(bytes)} in ${count(segments.length, "segment")}`;
  return [make("h3", data.pools[pool], make("small", ` ·${totals}`)), canvas];
}

function listenToPools() {
  $("pools").onpointerout = (event) => tip(event, "");
  $("smaller").onclick = () => set({ zoom: Math.max(state.zoom / 2, 1) });
  $("larger").onclick = () => set({ zoom: Math.min(state.zoom * 2, 256) });
}
