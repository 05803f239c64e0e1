"""The report in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from partco_lightning import discover
from partco_lightning.backbones import Backbone
from tests.support.commands import checkpoint, metrics, rows
from tests.support.making import write_photos, write_vit

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.skipif(not BROWSER and "CI" not in os.environ, reason="needs chromium on PATH"),
    pytest.mark.filterwarnings("ignore:.*count as foreground"),
]
FORMULA, MARKUP = "=SUM(1+1)", "<b>x"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=BROWSER, args=flags)
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith("http") and faults.append(r.url))
        yield page
        browser.close()
    assert not faults


def test_names_merges_and_moves_reach_the_next_run(page, tmp_path, monkeypatch):
    photos = write_photos(tmp_path / "photos", known=2)
    (photos / "class0").rename(photos / MARKUP)
    vit = write_vit(tmp_path / "vit", img_size=224, patch_size=56)
    discover(photos, "first", backbone=vit, epochs=0, num_classes=6)
    members = {id: [r["path"] for r in rows("first") if r["cluster"] == str(id)] for id in range(6)}

    page.goto(Path("first/report.html").absolute().as_uri())
    assert page.locator("#class-0 .name").input_value() == MARKUP
    assert page.locator("b").count() == 0
    facts = page.locator("#class-2 .facts").inner_text()
    assert facts.startswith(f"{len(members[2])} images · nearest known class: ")
    assert page.locator("#class-2 img").first.evaluate("i => i.decode().then(() => i.width)") > 0

    def name(id, text):
        page.fill(f"#class-{id} .name", text)
        page.press(f"#class-{id} .name", "Enter")

    def choose(button, id):
        button.click()
        page.select_option("#chooser select", str(id))
        page.click("#chooser .primary")

    name(2, FORMULA)
    choose(page.locator("#class-3 .merge"), 2)
    tile = page.locator("#class-4 .tile").first
    moved = tile.get_attribute("title")
    choose(tile, 0)
    name(5, "</script>, a slip")
    page.click("#undo")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("labels.csv")
    assert f'"\'{FORMULA}"' in Path("labels.csv").read_text()

    passes, prefix = [], Backbone.prefix
    monkeypatch.setattr(Backbone, "prefix", lambda s, x: passes.append(len(x)) or prefix(s, x))
    discover(photos, "second", backbone=vit, epochs=0, num_classes=5, labels="labels.csv")
    assert max(passes) <= 8  # the forecast and the attention sheet, but no caching
    assert checkpoint("second")["partco_lightning"]["known"] == [MARKUP, FORMULA, "class1"]
    decided = {*members[2], *members[3], moved}
    assert {r["path"] for r in rows("second")} == {r["path"] for r in rows("first")} - decided
    assert metrics("second")["labelled"] == 8 + len(decided)
    page.goto(Path("second/report.html").absolute().as_uri())
    assert page.locator("#class-1 .name").input_value() == FORMULA
