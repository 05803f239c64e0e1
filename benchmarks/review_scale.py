"""How soon `partco review` opens, scrolls, saves and learns, in Chromium.

    python benchmarks/review_scale.py

The runs are made up: noisy features around a centre for each class, and links to a few pictures.
Opening counts from the start of the command to the first picture, in a browser that is running.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml
from common import machine_name, write_photos
from playwright.sync_api import Page, sync_playwright

from partco_lightning.datasets.labels_csv import to_csv

HAS_PICTURE = "(within) => document.querySelector(`${within} img`)?.naturalWidth > 0"
SCROLL = """async () => {
    const frame = () => new Promise(requestAnimationFrame);
    const gaps = [];
    for (let last = await frame(); gaps.length < 200; ) {
        document.querySelector("#grid").scrollTop += 400;
        const now = await frame();
        gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""


def write_run(work: Path, images: int, classes: int, dim: int) -> Path:
    """Half the classes are known, a tenth of the images labelled, and a tenth sorted wrongly."""
    write_photos(work / "pictures", 0, classes, classes)
    rng, known, labelled = np.random.default_rng(0), classes // 2, images // 10
    truth = np.arange(images) % classes
    truth[-labelled:] %= known
    found = np.where(rng.random(images) < 0.1, rng.integers(classes, size=images), truth)
    found[-labelled:] = truth[-labelled:]
    points = rng.standard_normal((images, dim), dtype=np.float32)
    points += 0.7 * rng.standard_normal((classes, dim), dtype=np.float32)[truth]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    photos, run = work / "photos", work / "run"
    for folder in (photos, run):
        folder.mkdir()
    rows = []
    for row, cluster in enumerate(found.tolist()):
        (photos / f"{row}.jpg").symlink_to(work / f"pictures/unlabelled/{truth[row]}.jpg")
        name = f"class{cluster}" if cluster < known else f"new_{cluster:03}"
        rows.append((f"{row}.jpg", cluster, name, cluster >= known, 1))
    header = ("path", "cluster", "name", "is_new", "confidence")
    (run / "predictions.csv").write_bytes(to_csv(header, rows[:-labelled]))
    (run / "labelled.csv").write_bytes(to_csv(header, rows[-labelled:]))
    np.save(run / "embeddings.npy", points[:-labelled])
    np.save(run / "labelled_embeddings.npy", points[-labelled:])
    (run / "metrics.json").write_text(json.dumps({"labelled": labelled}))
    data = {"dataset": "folder", "root": str(photos)}
    (run / "config.yaml").write_text(yaml.safe_dump({"data": data}))
    return run


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"  {what}: {time.perf_counter() - start:.2f} s", flush=True)


@contextmanager
def opened(page: Page, run: Path, what: str) -> Iterator[None]:
    command = [sys.executable, "-m", "partco_lightning", "review", run, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            with timed(what):
                page.goto(server.stdout.readline().decode())
                page.wait_for_function(HAS_PICTURE, arg="#overview")
            yield
        finally:
            server.kill()


def press(page: Page, key: str, notice: str) -> None:
    page.keyboard.press(key)
    page.locator("#notice", has_text=notice).wait_for(state="attached")


def measure(page: Page, run: Path) -> None:
    with opened(page, run, "first opening, which prepares it"):
        pass
    with opened(page, run, "opening"):
        page.evaluate("fetch('api/warm-up', { method: 'POST' })")  # as the page does by itself
        with timed("showing all images"):
            page.keyboard.press("i")
            page.wait_for_function(HAS_PICTURE, arg="#grid")
        median, slow = np.percentile(page.evaluate(SCROLL), [50, 95])
        print(f"  a frame while scrolling: median {median:.0f} ms, 95th percentile {slow:.0f} ms")
        page.keyboard.press("End")
        with timed("saving a decision"):
            press(page, "x", "aside")
        with timed("Learn"):
            press(page, "l", "Learn")
    with opened(page, run, "opening with those decisions"):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[5000, 100_000])
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--dim", type=int, default=100, help="discover gives max(96, classes)")
    options = parser.parse_args()
    print(machine_name())
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(bypass_csp=True)  # which would forbid the scripts above
        page.set_default_timeout(600_000)
        for images in options.images:
            print(f"{images:,} images of {options.classes} classes, {options.dim} wide")
            with tempfile.TemporaryDirectory() as work:
                measure(page, write_run(Path(work), images, options.classes, options.dim))


if __name__ == "__main__":
    main()
