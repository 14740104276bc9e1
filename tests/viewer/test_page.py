"""What the page shows, beside what its snapshot says."""

import json
import pickle
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAILED = ROOT / "tests/samples/out-of-memory.pickle"
MIB = 1 << 20


def size(count):
    unit = max(count.bit_length() - 1, 0) // 10
    # The page rounds a half up, and Python would round it to even.
    return (
        f"{int(count * 10 / 1024**unit + 0.5) / 10} {'KMG'[unit - 1]}iB" if unit else f"{count} B"
    )


def frames(file):
    return [{"filename": file, "line": 1, "name": "f"}]


def block(file, mib=1, state="active_allocated", **more):
    return {"size": mib * MIB, "state": state, "frames": frames(file), **more}


def event(action, mib, at=0, file="a.py"):
    return {"action": action, "addr": at * MIB, "size": mib * MIB, "frames": frames(file)}


def numbers(text):
    return [int(found.replace(",", "")) for found in re.findall(r"(?i)events? ([\d,]+)", text)]


def selected(page):
    return (numbers(page.inner_text("#event")) or [0])[0]


def zoom(page):
    return [int(n.replace(",", "")) for n in re.findall(r"[\d,]+", page.inner_text("#range"))]


def pixels(page, selector, colour):
    """How many pixels of a canvas have just that colour."""
    script = """(canvas, colour) => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const text = (at) => `rgb(${data[at]}, ${data[at + 1]}, ${data[at + 2]})`;
        return data.filter((alpha, at) => at % 4 === 3 && alpha === 255 && text(at - 3) === colour).length;
    }"""
    return page.locator(selector).first.evaluate(script, colour)


def colour_of(page, site):
    return (
        page.locator("#sites button", has_text=site)
        .locator("i")
        .evaluate("i => i.style.background")
    )


@pytest.mark.parametrize(("width", "height"), [(1400, 900), (800, 500), (360, 640)])
def test_it_opens_on_the_findings(view, graphpool, width, height):
    page, [finding] = (
        view(FAILED, width, height),
        json.loads(graphpool("inspect", FAILED, "--json"))["findings"],
    )
    shown = page.inner_text("#findings").lower()
    assert all(line.lower() in shown for line in [finding["summary"], *finding["details"]])
    for selector in ("#findings", "#failure"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] <= height
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert "failed to allocate 48.0 MiB" in page.inner_text("#event")


def test_each_step_gives_its_event_and_its_totals(view):
    path = ROOT / "tests/samples/two-streams-expandable.pickle"
    page, [events] = view(path), pickle.loads(path.read_bytes())["device_traces"]
    page.locator("#timeline").press("Home")
    live = 0
    for number, recorded in enumerate(events, 1):
        page.keyboard.press("ArrowRight")
        live += {"alloc": 1, "free_requested": -1}.get(recorded["action"], 0) * recorded["size"]
        text, moment, details = page.locator("#event, #moment, #details").all_inner_texts()
        stream = f"stream {recorded['stream']:#x}" if recorded["stream"] else "the default stream"
        assert text.startswith(f"Event {number} ")
        assert (
            f"{size(recorded['size'])} at {recorded['addr']:#x} on {stream}, in pool default"
            in text
        )
        assert f": {size(live)} live" in moment
        assert all(f"{it['filename']}:{it['line']}" in details for it in recorded.get("frames", []))


def test_event_numbers_are_true_in_a_long_history(view, graphpool, tmp_path):
    path = tmp_path / "long.json"
    graphpool(
        "replay",
        ROOT / "benches/traces/llama-generate-eager.trace",
        "--device=host",
        "--snapshot",
        path,
    )
    page, [events] = view(path), json.loads(path.read_text())["device_traces"]
    assert "peaks shown" in page.inner_text("#about")
    width, ends = page.locator("#timeline").bounding_box()["width"], []
    for tenth in range(2, 10):
        page.locator("#timeline").click(position={"x": width * tenth / 10, "y": 25})
        assert f"{events[selected(page) - 1]['addr']:#x}" in page.inner_text("#event")
        page.locator("#pools").press("ArrowLeft")
        for _ in range(12):
            page.keyboard.press("ArrowLeft")
            text = page.locator("#details p").first.inner_text()
            address = int(re.search(r"0x[0-9a-f]+", text)[0], 16)
            for number, action in zip(numbers(text), ("alloc", "free_requested"), strict=False):
                assert (events[number - 1]["action"], events[number - 1]["addr"]) == (
                    action,
                    address,
                )
                ends.append(action)
    assert "free_requested" in ends


def test_states_streams_and_pools_are_told_apart_in_words(view):
    blocks = [
        block("a.py", 1),
        block("a.py", 2, pinned=True),
        block("a.py", 3, "active_pending_free"),
        block("a.py", 4, "active_pending_free", pinned=True),
        block("a.py", 5, "inactive", graph_held=True),
    ]
    sleeper = {"stream": 16, "segment_pool_id": [1, 0], "asleep": True, "blocks": [block("b.py")]}
    page = view({"segments": [{"address": 0, "blocks": blocks}, {"address": 64 * MIB, **sleeper}]})
    first, second = page.locator("#pools h3").all_inner_texts()
    assert (
        second
        == "Graph pool (1, 0), on stream 0x10 · 1.0 MiB in 1 segment · 1.0 MiB live · 1.0 MiB asleep"
    )
    states = ["live", "live and pinned", "pending", "freed but pinned", "free but held by graphs"]
    for mib, state in enumerate(states, 1):
        page.locator("#pools").press("ArrowRight")
        assert f"{mib}.0 MiB {state}" in first and f"It is {state}" in page.inner_text("#details")
    page.keyboard.press("ArrowRight")
    assert "It is live, and asleep" in page.inner_text("#details")


def test_a_free_is_pending_until_it_completes(view):
    actions = ["alloc", "free_requested", "snapshot", "free_completed"]
    segment = {"address": 0, "blocks": [block("a.py", state="inactive")]}
    page = view({"segments": [segment], "device_traces": [[event(it, 1) for it in actions]]})
    for is_pending in (False, True, True, False):
        assert ("1.0 MiB pending" in page.inner_text("#pools")) == is_pending
        page.click("#previous")


def test_a_small_site_is_shown_alone_and_the_peak_has_colours(view):
    blocks = [block(f"site{index}.py", 40 - index) for index in range(20)]
    quiet = [event("snapshot", 0)] * 50
    spike = [event("alloc", 100, 610, "spike.py"), event("free_requested", 100, 610)]
    segment = {"address": 0, "blocks": [*blocks, block("", 100, "inactive")]}
    page = view({"segments": [segment], "device_traces": [quiet + spike + quiet]})
    page.click("#to-peak")
    assert (
        colour_of(page, "spike.py") != colour_of(page, "site19.py") == colour_of(page, "site18.py")
    )

    for canvas in ("#timeline", "#pools canvas"):
        areas = []
        for site in ("site0.py", "site19.py"):
            page.locator("#sites button", has_text=site).click()
            areas.append(pixels(page, canvas, colour_of(page, site)))
            assert pixels(page, canvas, colour_of(page, "site1.py:")) == 0
        assert areas[1] / areas[0] == pytest.approx(21 / 40, rel=0.2)


def test_every_device_and_failure_can_be_reached(view):
    segments = [
        {"device": it, "address": 0, "blocks": [block(f"gpu{it}.py", 9 - it)]} for it in range(3)
    ]
    failures = [{"action": "oom", "size": mib * MIB, "device_free": 0} for mib in range(1, 151)]
    page = view({"segments": segments, "device_traces": [[], failures, []]})
    assert page.inner_text("#about").startswith("device 1")
    for number in (150, 1, 2):
        assert (
            page.inner_text("#failure") == f"Failure {number} of 150: a request for {number}.0 MiB"
        )
        page.click("#next-failure")
    page.select_option("#devices", index=2)
    assert "gpu2.py" in page.inner_text("#sites") and page.is_hidden("#failures")
    page.click("#back")
    assert page.inner_text("#failure").startswith("Failure 3 of")


@pytest.mark.parametrize("has_mouse", [True, False])
def test_zooming_stepping_selecting_and_going_back(view, has_mouse):
    page = view(FAILED)

    def do(button, key):
        page.click(button) if has_mouse else page.keyboard.press(key)
        low, high = zoom(page)
        assert low <= selected(page) <= high
        return high - low

    whole, start = zoom(page), selected(page)
    assert [do("#zoom-in", "+") for _ in range(6)][-1] == 13
    for _ in range(20):
        do("#previous", "ArrowLeft")
    assert selected(page) == start - 20
    if has_mouse:
        page.locator("#pools canvas").first.click(position={"x": 2, "y": 10})
    else:
        page.locator("#pools").press("ArrowRight")
    assert "It is live" in page.inner_text("#details")
    do("#back", "Backspace")
    assert "It is live" not in page.inner_text("#details")
    for _ in range(6):
        do("#back", "Backspace")
    assert (zoom(page), selected(page)) == (whole, start) and page.is_disabled("#back")


def test_a_drag_takes_the_selection_along(view):
    page = view(FAILED)
    ends = [{"x": x, "y": 100} for x in (200, 300)]
    page.drag_and_drop("#timeline", "#timeline", source_position=ends[0], target_position=ends[1])
    low, high = zoom(page)
    assert 0 < low <= selected(page) <= high < 400


def test_missing_history_is_marked(view):
    assert view(FAILED).is_hidden("#missing")
    segment = {"address": 0, "blocks": [block("a.py")]}
    header = {"overwritten": 5, "gaps": 1}
    page = view(
        {"graphpool": header, "segments": [segment], "device_traces": [[event("alloc", 1)] * 2]}
    )
    assert all(words in page.inner_text("#missing") for words in ("earlier", "where", "a free"))
    assert pixels(page, "#timeline", "rgb(168, 92, 0)") > 500


def test_names_stay_text_and_stay_apart(view):
    generated = [f"/gen/{'x' * 50}variant{index}{'y' * 50}.py" for index in range(3)]
    names = [*generated, "/one/model.py", "/two/model.py", "<img src=x onerror=boom()>"]
    page = view({"segments": [{"address": 0, "blocks": [block(name) for name in names]}]})
    shown = page.locator("#sites span").all_inner_texts()
    for part in ("variant0", "variant1", "variant2", "one/", "two/", "<img src=x"):
        assert sum(part in text for text in shown) == 1, shown
    assert max(map(len, shown)) < 100 and page.locator("img").count() == 0
