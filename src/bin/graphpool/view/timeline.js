// Live bytes over time, as a band for each call site under a line for the reserved bytes.

const PLOT = { left: 66, right: 8, top: 22, height: 240, bottom: 22 };
/** The columns that were last drawn. Each shows the highest of its samples, so no peak is lost. */
let chart = { key: null };

/** The first sample in a range at which the most is live. */
function highest(from, to) {
  let best = from;
  for (let at = from + 1; at < to; at++) if (samples[at].live > samples[best].live) best = at;
  return best;
}

/** Takes one pass over the blocks, however many columns each of them covers. */
function layOutChart(width) {
  const { from, to } = state;
  const length = Math.min(to - from, Math.max(1, Math.floor(width)));
  const edge = (column) => from + Math.floor((column * (to - from)) / length);
  const shown = Array.from({ length }, (_, column) => highest(edge(column), edge(column + 1)));
  // The first column that shows each sample or a later one.
  const firstColumn = new Uint32Array(samples.length + 1);
  for (let sample = 0, column = 0; sample <= samples.length; sample++) {
    while (column < length && shown[column] < sample) column++;
    firstColumn[sample] = column;
  }
  const changes = bandSites.map(() => new Float64Array(length + 1));
  for (const block of blocks) {
    const band = block.state === LIVE && changes[bands[block.site]];
    if (!band) continue;
    band[firstColumn[block.from]] += block.bytes;
    band[firstColumn[block.to]] -= block.bytes;
  }
  const held = changes.map(() => 0);
  const columns = shown.map((sample, column) => {
    let sum = 0;
    const tops = changes.map((band, index) => (sum += held[index] += band[column]));
    return { sample, tops };
  });
  const most = samples.slice(from, to).reduce((most, it) => Math.max(most, it.live, it.reserved), 1024);
  return { columns, width, most };
}

function drawTimeline() {
  const canvas = $("timeline");
  const width = canvas.clientWidth - PLOT.left - PLOT.right;
  if (width <= 0) return;
  const key = `${state.from} ${state.to} ${width}`;
  if (chart.key !== key) chart = { key, ...layOutChart(width) };
  const pen = context(canvas, canvas.clientWidth, PLOT.top + PLOT.height + PLOT.bottom);
  pen.translate(PLOT.left, PLOT.top);
  const { columns, most } = chart;
  const y = (bytes) => PLOT.height * (1 - bytes / most);
  const x = (column) => Math.round((column * width) / columns.length);
  const steps = (valueOf) => columns.flatMap((column, at) => {
    const level = y(valueOf(column));
    return [[x(at), level], [x(at + 1), level]];
  });
  const path = (points) => {
    pen.beginPath();
    for (const point of points) pen.lineTo(...point);
  };

  drawAxes(pen, width, y);
  let floor = steps(() => 0);
  for (const band of [...bandSites.keys(), OTHER]) {
    const roof = steps((column) => column.tops[band] ?? samples[column.sample].live);
    pen.globalAlpha = state.site === null || bands[state.site] === band ? 1 : 0.3;
    pen.fillStyle = COLOURS[band];
    path([...roof, ...floor.reverse()]);
    pen.fill();
    floor = roof;
  }
  Object.assign(pen, { globalAlpha: 1, strokeStyle: theme("dim"), fillStyle: theme("dim"), textAlign: "left" });
  path(steps((column) => samples[column.sample].reserved));
  pen.stroke();
  pen.fillRect(0, -14, 16, 1);
  pen.fillText("reserved", 20, -10);

  const mark = (sample, colour, thickness) => {
    if (!isAt(state, sample)) return;
    pen.fillStyle = theme(colour);
    const left = ((sample - state.from + 0.5) / (state.to - state.from)) * width - thickness / 2;
    pen.fillRect(Math.round(left), -8, thickness, PLOT.height + 8);
  };
  failures.forEach(({ sample }) => mark(sample, "alarm", 4));
  mark(state.sample, "ink", 2);
  $("unzoom").hidden = state.to - state.from === samples.length;
  return pen;
}

function drawAxes(pen, width, y) {
  pen.textAlign = "right";
  const stride = 2 ** Math.ceil(Math.log2(chart.most / 6));
  for (let bytes = 0; bytes <= chart.most; bytes += stride) {
    pen.fillStyle = theme("rule");
    pen.fillRect(0, Math.round(y(bytes)), width, 1);
    pen.fillStyle = theme("dim");
    pen.fillText(size(bytes).replace(".0", ""), -6, y(bytes) + 4);
  }
  const ticks = clamp(Math.floor(width / 150), 1, state.to - state.from - 1);
  for (let tick = 0; tick <= ticks; tick++) {
    const { event } = samples[sampleAt((tick / ticks) * width)];
    pen.textAlign = tick === 0 ? "left" : tick === ticks ? "right" : "center";
    pen.fillText(`${tick ? "" : "event "}${number(event)}`, (tick / ticks) * width, PLOT.height + 16);
  }
}

function sampleAt(x) {
  return clamp(state.from + Math.floor((x / chart.width) * (state.to - state.from)), state.from, state.to - 1);
}

/** The sample and the band under the pointer. Above the bands there is none. */
function pointAt(event) {
  const { columns, width, most } = chart;
  const at = clamp(Math.floor(((event.offsetX - PLOT.left) / width) * columns.length), 0, columns.length - 1);
  const { sample, tops } = columns[at];
  const bytes = (1 - (event.offsetY - PLOT.top) / PLOT.height) * most;
  if (bytes < 0 || bytes >= samples[sample].live) return { sample, band: null };
  const band = tops.findIndex((top) => bytes < top);
  return { sample, band: band < 0 ? OTHER : band };
}

/** The band's site, or the largest of those that share the last band. */
function siteOf({ sample, band }) {
  if (band !== OTHER) return bandSites[band] ?? null;
  const others = blocks.filter((it) => it.state === LIVE && isAt(it, sample) && bands[it.site] === OTHER);
  return groups(others, (block) => block.site)[0]?.key ?? null;
}

function listenToTimeline() {
  const canvas = $("timeline");
  let pressed = null;
  const dragged = (event) => pressed !== null && Math.abs(event.offsetX - pressed) > 4;
  canvas.onpointerdown = (event) => {
    pressed = event.offsetX;
    tip(event, "");
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (dragged(event)) {
      const pen = Object.assign(drawTimeline(), { fillStyle: theme("ink"), globalAlpha: 0.2 });
      pen.fillRect(pressed - PLOT.left, 0, event.offsetX - pressed, PLOT.height);
    }
    const { sample, band } = pointAt(event);
    const name = band === null ? [] : [band === OTHER ? "Other call sites" : data.sites[bandSites[band]][0]];
    tip(event, [...name, describeSample(sample)].join("\n"));
  };
  canvas.onpointerup = (event) => {
    if (dragged(event)) {
      const [from, to] = [pressed, event.offsetX].map((x) => sampleAt(x - PLOT.left)).sort((a, b) => a - b);
      set({ from, to: to + 1 });
    } else if (pressed !== null) {
      const point = pointAt(event);
      set({ sample: point.sample, site: siteOf(point), block: null });
    }
    pressed = null;
  };
  canvas.onpointerleave = canvas.onpointercancel = (event) => {
    pressed = null;
    tip(event, "");
  };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) set({ sample: clamp(state.sample + step, state.from, state.to - 1) });
  };
  canvas.ondblclick = $("unzoom").onclick = () => set({ from: 0, to: samples.length });
}

