"""Draws the README's two pictures from the demo's synthetic creatures. It needs Chromium.

python docs/scripts/pictures.py
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from partco_lightning import discover
from partco_lightning.datasets.demo import read_demo

PICTURES = Path(__file__).parent.parent / "pictures"
PARTCO = [sys.executable, "-m", "partco_lightning"]
WINDOW = {"width": 1100, "height": 560}
TILE = 132  # of the sheet of parts, with its gap


def write_creatures(folder: Path) -> None:
    table = read_demo(train=True)
    for row, (pixels, label) in enumerate(zip(table.images, table.labels, strict=True)):
        home = folder / (table.known[label] if label >= 0 else "unlabelled")
        home.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(home / f"{row}.png")


def draw_parts(work: Path) -> None:
    flags = ["--config", "demo.yaml", "--partco.num_parts", "fine", "--out", work]
    subprocess.run([*PARTCO, "parts", *flags], check=True)
    sheet = Image.open(next(work.rglob("parts.png")))
    sheet.crop((0, 0, 4 * TILE - 4, 2 * TILE - 4)).save(PICTURES / "parts.jpg", quality=88)


def photograph_review(run: Path) -> None:
    command = [*PARTCO, "review", run, "--no-browser"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            address = next(line for line in server.stdout if line.startswith("http://"))
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport=WINDOW, bypass_csp=True)  # for the two waits
            page.goto(address.strip())
            page.wait_for_function("document.images.length > 20")
            page.wait_for_function("[...document.images].every(image => image.complete)")
            page.screenshot(path=PICTURES / "review.jpg", quality=88)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        draw_parts(work / "parts")
        write_creatures(work / "creatures")
        photograph_review(discover(work / "creatures", work / "run", epochs=0))
