"""Opens pages from `graphpool view` in Chromium. scripts/check-viewer.sh runs these tests."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

PROGRAM = os.environ.get("GRAPHPOOL", Path(__file__).parents[2] / "target/debug/graphpool")


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def graphpool():
    def run(*arguments):
        done = subprocess.run([PROGRAM, *arguments], stdout=subprocess.PIPE, text=True, check=False)
        assert done.returncode < 2
        return done.stdout

    return run


@pytest.fixture
def view(browser, graphpool, tmp_path):
    """Gives the page of a file, or of a snapshot as a dict. Any error in its script fails the test."""
    context, errors = browser.new_context(offline=True), []

    def open_page(snapshot, width=1400, height=900):
        if isinstance(snapshot, dict):
            (tmp_path / "in.json").write_text(json.dumps(snapshot))
            snapshot = tmp_path / "in.json"
        graphpool("view", snapshot, "-o", tmp_path / "out.html")
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(10_000)
        page.set_viewport_size({"width": width, "height": height})
        page.goto((tmp_path / "out.html").as_uri())
        assert not errors
        return page

    yield open_page
    context.close()
    assert not errors
