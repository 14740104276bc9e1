// The scripts are joined into one module, in which this file comes first. Names come from the snapshot, so they
// reach the page only as text nodes.

const $ = (id) => document.getElementById(id);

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
function capital(text) { return text.charAt(0).toUpperCase() + text.slice(1); }
function styled(className, element) { return Object.assign(element, { className }); }
function describePlace({ bytes, address }) { return `${size(bytes)} at 0x${address.toString(16)}`; }

/** Short forms of `names`. Any two that differ still do, and show where. */
function shorten(names) {
  const [LONGEST, KEPT, AROUND] = [64, 28, 8];
  const cut = (name) => (name.length > LONGEST ? `${name.slice(0, KEPT)}…${name.slice(-KEPT)}` : name);
  // Folders would push the line's number out of sight.
  const brief = (name) => cut(name.replace(/^.*[\\/](?=[^\\/]*:\d+)/, ""));
  const short = new Map();
  for (const [text, alike] of Map.groupBy(new Set(names), brief)) {
    alike.sort();
    alike.forEach((name, index) => {
      // In sorted order, the names that are most like this one are its neighbours.
      const neighbours = [alike[index - 1], alike[index + 1]].filter((other) => other !== undefined);
      const places = neighbours.map((other) => name.split("").findIndex((unit, at) => unit !== other[at]));
      const parts = [...new Set(places)].sort((a, b) => a - b)
        .map((at) => `…${name.slice(Math.max(0, at - AROUND), Math.max(0, at) + AROUND)}…`);
      short.set(name, parts.length ? `${text} in ${parts.join("")}` : text);
    });
  }
  return names.map((name) => short.get(name));
}

