// What is selected, and the ways to change that.

const page = JSON.parse($("data").textContent);
const devices = [];
/** How many call sites are added to the list at a time. */
const ROWS = 200;

/** The device that is shown. */
let device;
/** `from` and `to` are the samples of the timeline's zoom, and `zoom` is that of the pools. */
let state;
/** The states that Back returns to. */
const earlier = [];

/** Changes the state, and redraws. The zoom moves if it must, so that the selected moment is always in it. */
function set(change) {
  state = { ...state, ...change };
  device = devices[state.device] ??= readDevice(page.devices[state.device]);
  const { last } = device;
  const length = clamp(state.to - state.from, 1, last + 1);
  state.sample = clamp(state.sample, 0, last);
  state.from = clamp(clamp(state.from, state.sample - length + 1, state.sample), 0, last + 1 - length);
  state.to = state.from + length;
  if (state.block && !isAt(state.block, state.sample)) state.block = null;

  const present = device.blocks.filter((block) => isAt(block, state.sample));
  const live = present.filter((block) => isLive(block, state.sample));
  $("back").ariaDisabled = !earlier.length;
  showAnswer();
  showMoment(live);
  drawTimeline();
  drawPools(present);
  listSites(live);
  showDetails(live);
}

/** Like `set`, for a change that Back undoes. */
function go(change) {
  earlier.push(state);
  set(change);
}

function back() {
  if (earlier.length) set(earlier.pop());
}

/** A device as it first appears: at its last failure, or else at its end. */
function opening(index) {
  const { samples, failures } = page.devices[index];
  const sample = failures.at(-1)?.[0] ?? samples.length - 1;
  return { device: index, sample, site: null, block: null, from: 0, to: samples.length, zoom: 1, rows: ROWS };
}

function step(steps) { set({ sample: state.sample + steps }); }

/** Shows `factor` times as many samples, around the selected one. */
function zoomTimeline(factor) {
  const length = clamp(Math.round((state.to - state.from) * factor), Math.min(4, device.last + 1), device.last + 1);
  const from = state.sample - Math.floor(length / 2);
  if (length !== state.to - state.from) go({ from, to: from + length });
}

/** The nearest failure in a `direction`, going round at the ends. */
function goToFailure(direction) {
  const all = direction > 0 ? device.failures : device.failures.toReversed();
  const failure = all.find(({ sample }) => (sample - state.sample) * direction > 0) ?? all[0];
  if (failure) go({ sample: failure.sample });
}

/** Has `element` answer to the keys of `actions`, in place of the browser. */
function onKeys(element, actions) {
  element.onkeydown = (event) => {
    const isOthers = event.ctrlKey || event.metaKey || event.altKey;
    if (isOthers || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event.shiftKey ? Math.ceil((state.to - state.from) / 20) : 1);
  };
}

function start() {
  document.title = $("file").textContent = page.file;
  $("devices").hidden = page.devices.length < 2;
  $("devices").append(...page.devices.map(({ identity, failures }) => (
    make("option", `${identity}${failures.length ? ", out of memory" : ""}`)
  )));
  $("devices").onchange = () => go(opening($("devices").selectedIndex));
  const buttons = {
    back,
    "more-sites": () => set({ rows: state.rows + ROWS }),
    previous: () => step(-1),
    next: () => step(1),
    "zoom-in": () => zoomTimeline(0.5),
    "zoom-out": () => zoomTimeline(2),
    "previous-failure": () => goToFailure(-1),
    "next-failure": () => goToFailure(1),
    "to-peak": () => go({ sample: device.peak }),
    "to-end": () => go({ sample: device.last }),
  };
  for (const [id, action] of Object.entries(buttons)) $(id).onclick = action;
  onKeys(document, {
    ArrowLeft: (steps) => step(-steps),
    ArrowRight: step,
    "+": buttons["zoom-in"],
    "=": buttons["zoom-in"],
    "-": buttons["zoom-out"],
    Backspace: back,
    Escape: () => go({ site: null, block: null }),
  });
  onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => set({});
  listenToTimeline();
  listenToPools();
  set(opening(page.first));
}

