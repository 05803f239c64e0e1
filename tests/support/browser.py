"""Chromium, for the tests of the report and of the review."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
needs_browser = pytest.mark.skipif(
    not BROWSER and "CI" not in os.environ, reason="needs chromium on PATH"
)


@contextmanager
def chromium():
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=flags)
        yield browser
        browser.close()


@contextmanager
def watched(browser, allowed):
    """A window that fails the test if a script fails, or asks for anything outside `allowed`."""
    context, faults = browser.new_context(), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda r: r.url.startswith(allowed) or faults.append(r.url))
    context.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
    yield context
    context.close()
    assert not faults
