// Live bytes over time, as a band for each call site under a line for the reserved bytes.

const PLOT = { left: 66, right: 8, top: 22, height: 240, bottom: 22 };
/** The columns that were last drawn. Each shows the highest of its samples, so no peak is lost. */
let chart = { key: null };

/** The sites that have bands, from the lowest up. A selected site always has one, and it is the lowest. */
function bandSites() {
  return state.site === null ? device.bandSites : [...new Set([state.site, ...device.bandSites])];
}

function colourOf(site) {
  const band = device.bandSites.indexOf(site);
  return band >= 0 ? COLOURS[band] : site === state.site ? theme("chosen") : COLOURS[OTHER];
}

/** Takes one pass over the blocks, however many columns each of them covers. */
function layOutChart(width) {
  const [{ from, to }, { samples, blocks }, sites] = [state, device, bandSites()];
  const length = Math.min(to - from, Math.max(1, Math.floor(width)));
  const edge = (column) => from + Math.floor((column * (to - from)) / length);
  const shown = Array.from({ length }, (_, column) => highest(samples, edge(column), edge(column + 1)));
  // The first column that shows each sample or a later one.
  const firstColumn = new Uint32Array(samples.length + 1);
  for (let sample = 0, column = 0; sample <= samples.length; sample++) {
    while (column < length && shown[column] < sample) column++;
    firstColumn[sample] = column;
  }
  const changes = sites.map(() => new Float64Array(length + 1));
  for (const block of blocks) {
    const band = changes[sites.indexOf(block.site)];
    if (!band) continue;
    band[firstColumn[block.from]] += block.bytes;
    band[firstColumn[block.freed]] -= block.bytes;
  }
  const held = changes.map(() => 0);
  const columns = shown.map((sample, column) => {
    let sum = 0;
    const tops = changes.map((band, index) => (sum += held[index] += band[column]));
    return { sample, tops };
  });
  const most = samples.slice(from, to).reduce((most, it) => Math.max(most, it.live, it.reserved), 1024);
  return { columns, width, most, sites };
}

function drawTimeline() {
  const canvas = $("timeline");
  const width = canvas.clientWidth - PLOT.left - PLOT.right;
  if (width <= 0) return;
  const key = [state.device, state.site, state.from, state.to, width].join();
  if (chart.key !== key) chart = { key, ...layOutChart(width) };
  const pen = context(canvas, canvas.clientWidth, PLOT.top + PLOT.height + PLOT.bottom);
  pen.translate(PLOT.left, PLOT.top);
  const [{ columns, most, sites }, { samples }] = [chart, device];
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
  for (const [band, site] of [...sites, undefined].entries()) {
    const roof = steps((column) => column.tops[band] ?? samples[column.sample].live);
    pen.globalAlpha = state.site === null || site === state.site ? 1 : 0.2;
    pen.fillStyle = colourOf(site);
    path([...roof, ...floor.reverse()]);
    pen.fill();
    floor = roof;
  }
  Object.assign(pen, { globalAlpha: 1, strokeStyle: theme("dim"), fillStyle: theme("dim"), textAlign: "left" });
  path(steps((column) => samples[column.sample].reserved));
  pen.stroke();
  pen.fillRect(0, -14, 16, 1);
  pen.fillText("reserved", 20, -10);

  const mark = (sample, colour, thickness, height = PLOT.height + 8) => {
    if (!isAt(state, sample)) return;
    pen.fillStyle = theme(colour);
    const left = ((sample - state.from + 0.5) / (state.to - state.from)) * width - thickness / 2;
    pen.fillRect(Math.round(left), -8, thickness, height);
  };
  device.omissions.forEach((sample) => mark(sample, "missing", 3, 8));
  device.failures.forEach(({ sample }) => mark(sample, "alarm", 4));
  mark(state.sample, "ink", 2);
  markMissingHistory(pen, width);
  return pen;
}

function markMissingHistory(pen, width) {
  const showsStart = device.lacks_start && state.from === 0;
  pen.fillStyle = theme("missing");
  if (showsStart) for (let top = 0; top < PLOT.height; top += 10) pen.fillRect(0, top, 5, 6);
  if (device.has_gaps) for (let left = 0; left < width; left += 10) pen.fillRect(left, -3, 5, 2);
  const marks = [
    showsStart && "The dashes at the left: earlier events are missing.",
    device.has_gaps && "The dashes along the top: events are missing, and the file does not say where.",
    device.omissions.length && "The ticks at the top: an allocation or a free was not recorded.",
  ];
  $("missing").textContent = marks.filter(Boolean).join(" ");
  const [first, last] = [state.from, state.to - 1].map((sample) => number(device.samples[sample].number));
  $("range").textContent = `Events ${first} to ${last}`;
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
    const event = device.samples[sampleAt((tick / ticks) * width)].number;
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
  if (bytes < 0 || bytes >= device.samples[sample].live) return { sample, band: null };
  const band = tops.findIndex((top) => bytes < top);
  return { sample, band: band < 0 ? tops.length : band };
}

/** The band's site, or the largest of those that share the last band. */
function siteOf({ sample, band }) {
  if (band !== chart.sites.length) return chart.sites[band] ?? null;
  const others = device.blocks.filter((it) => isLive(it, sample) && !chart.sites.includes(it.site));
  return groups(others, (block) => block.site)[0]?.key ?? null;
}

function listenToTimeline() {
  const canvas = $("timeline");
  let pressed = null;
  const dragged = (event) => pressed !== null && Math.abs(event.offsetX - pressed) > 4;
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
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
    const name = band === null ? [] : [device.sites[chart.sites[band]]?.line ?? "Other call sites"];
    tip(event, [...name, describeSample(sample)].join("\n"));
  };
  canvas.onpointerup = (event) => {
    if (dragged(event)) {
      const [from, to] = [pressed, event.offsetX].map((x) => sampleAt(x - PLOT.left)).sort((a, b) => a - b);
      go({ from, to: to + 1, sample: clamp(state.sample, from, to) });
    } else if (pressed !== null) {
      const point = pointAt(event);
      go({ sample: point.sample, site: siteOf(point), block: null });
    }
    pressed = null;
  };
  canvas.onpointerleave = canvas.onpointercancel = (event) => {
    pressed = null;
    tip(event, "");
  };
  canvas.ondblclick = () => zoomTimeline(Infinity);
  onKeys(canvas, { Home: () => go({ sample: state.from }), End: () => go({ sample: state.to - 1 }) });
}

