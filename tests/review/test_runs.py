"""Every kind of run opens; and the command itself."""

import signal
import socket
import sys
import tarfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

from partco_lightning import Results, discover, predict
from partco_lightning.parts.labeller import Labeller
from partco_lightning.review.review import Review
from tests.support.commands import REPOSITORY, finish, free_port, partco, small, start
from tests.support.making import write_vit
from tests.support.reviews import Client, rows_of, served_by_the_command, stem

pytestmark = pytest.mark.filterwarnings("ignore:.*(count as foreground|no positive pair)")


def parts_of(review, row=0):
    answer = Client(review).get(f"images/{row}/parts")
    assert answer.status_code == 200, answer.json
    return np.array(answer.json)


def test_a_review_of_discover_reaches_the_next_run_and_predict_opens_too(photos, tmp_path):
    vit = write_vit(tmp_path / "vit", img_size=224, patch_size=56)
    first = discover(photos, "first", backbone=vit, epochs=0, num_classes=6)
    with Review(first) as review:
        assert parts_of(review).shape == (4, 4)
        review.take(review.edits.make_class(rows_of(review, "4_"), "=NA"))
        review.take(review.edits.set_aside(rows_of(review, "0_0")))
        decided = dict(
            zip(review.collection.predictions.paths, review.labelling.labels(), strict=True)
        )
    labels = first / "labels.csv"
    second = Results(
        discover(photos, "second", backbone=vit, epochs=0, num_classes=6, labels=labels)
    )
    assert dict(zip(second.paths, [name or "" for name in second.truth], strict=True)) == decided

    with Review(predict(first, photos)) as review:
        assert set(review.labelling.names.values()) == {"class0", "class1", "class2"}
        assert not any(review.labelling.labels())
        review.learn(3)
        assert set(review.labelling.image_names()) == {"class0", "class1", "class2"}
        assert parts_of(review).shape == (4, 4)


def test_a_run_of_the_first_release_opens_with_its_own_labeller(tmp_path, monkeypatch):
    with tarfile.open(REPOSITORY / "tests/released/b85e428.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for config in map(Path, ("tuned/config.yaml", "simgcd/config.yaml")):
        config.write_text(config.read_text().replace("/partco/labels", f"{tmp_path}/labels"))
    with Review("simgcd", "photos") as review:
        assert parts_of(review).shape == (4, 4)
    monkeypatch.setattr(Labeller, "fit", None)
    with Review("tuned", "photos") as review:
        labels = zip(review.collection.predictions.paths, review.labelling.labels(), strict=True)
        assert [stem(path) for path, label in labels if label == "=dunnock"] == ["3_0", "3_1"]
        assert parts_of(review).max() > 0


def test_a_run_that_trained_on_the_foreground_shows_distinct_parts(vit, photos):
    flags = [*small(vit, photos, epochs=1), "--model.num_classes", 6, "--data.zoom", "none"]
    partco("fit", "--config", "tuned.yaml", *flags, "--out", "foreground")
    with Review("foreground") as review:
        assert parts_of(review).max() > 1


def test_a_run_of_fit_on_images_without_files_shows_them(vit):
    flags = small(vit, "unused", epochs=0)[2:]
    partco("fit", "--config", "demo.yaml", "--config", "frozen.yaml", *flags, "--out", "demo")
    with Review("demo") as review:
        client = Client(review)
        assert client.get("images/159/thumbnail").mimetype == "image/jpeg"
        assert client.get("api/run").json["missingNote"] == ""
        assert client.get("api/run").json["discoverCommand"] is None
        assert client.get("images/0/facts").json["time"] is None


def test_a_prepared_run_opens_without_torch_and_learns_without_timm(review, run):
    review.close()
    program = f"""
import sys
from partco_lightning.review.server import Review, make_app
review = Review({str(run)!r})
client = make_app(review, "t").test_client()
paths = ("", "api/run", "api/state", "images/0/thumbnail")
print([client.get(f"/t/{{path}}").status_code for path in paths], "torch" in sys.modules)
review.learn()
print("timm" in sys.modules)
"""
    assert finish(start("-c", program)).splitlines() == ["[200, 200, 200, 200] False", "False"]


def test_the_command_serves_on_loopback_opens_a_browser_and_ends_quietly(review, run):
    review.close()
    port, browser = free_port(), f"{sys.executable} -c 'import sys; print(*sys.argv)' %s"
    with served_by_the_command(run, "--port", port, BROWSER=browser) as (process, address):
        assert address.startswith(f"http://127.0.0.1:{port}/")
        assert process.stdout.readline() == f"-c {address}\n"
        with build_opener(ProxyHandler({})).open(address) as page:
            assert b"partco review" in page.read()
        process.send_signal(signal.SIGINT)
        assert finish(process) == ""


def test_a_second_command_is_refused_until_the_first_has_ended(review, run, capsys):
    review.close()
    with served_by_the_command(run, "--no-browser") as (first, _):
        with pytest.raises(SystemExit):
            partco("review", run, "--no-browser")
        assert "being reviewed already" in capsys.readouterr().err.splitlines()[-1]
        first.kill()
        first.wait()
    with Review(run) as second:
        second.take(second.edits.accept(rows_of(second, "0_4")))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["photos"], "no finished run"),
        (["run", "--root", "nowhere"], "There is no nowhere"),
        (["run", "--port", 70000], "--port is 70000"),
        (["run", "--port", "taken"], "Choose another with --port"),
    ],
)
def test_bad_flags_get_one_line(run, capsys, flags, complaint):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit):
        port = taken.getsockname()[1]
        partco("review", *(port if flag == "taken" else flag for flag in flags), "--no-browser")
    assert complaint in capsys.readouterr().err.splitlines()[-1]
