"""The second look, on small bright objects that lie anywhere in a dark frame."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import LightningModule
from PIL import Image

from benchmarks.middle_crop import moved_to_the_middle
from partco_lightning import Embedder, PartCoError, Results, predict
from partco_lightning.backbones import Backbone
from partco_lightning.data.batches import HalfLabelledBatches
from partco_lightning.datasets.views import CENTRE, Boxes, View
from partco_lightning.descriptors.objects import ObjectMask, square_around, strongest_blob
from partco_lightning.hardware import Processor
from partco_lightning.methods import SimGCD
from partco_lightning.methods.building import fit_descriptor
from tests.support.commands import checkpoint, partco, rows, small
from tests.support.making import SIZE, make_data, make_trainer, same_weights, save

pytestmark = pytest.mark.usefixtures("narrow_heads")

WIDTH, HEIGHT, SIDE = 96, 64, 24


def place(label, index):
    """The object's left and top."""
    rng = np.random.default_rng([label, index])
    return int(rng.integers(12, WIDTH - SIDE - 12)), int(rng.integers(8, HEIGHT - SIDE - 8))


def write_scenes(folder, told_by="object"):
    for label in range(4):
        tint = np.array([label % 2, label // 2, 1 - label % 2])
        for index in range(12):
            scene = np.random.default_rng([label, index]).integers(0, 8, (HEIGHT, WIDTH, 3))
            if told_by == "ground":
                scene[:10] += 70 * tint
                scene[-10:] += 70 * tint
            left, top = place(label, index) if told_by == "object" else (36, 20)
            scene[top : top + SIDE, left : left + SIDE] = 200 + 50 * tint * (told_by == "object")
            home = f"class{label}" if label < 3 and index < 6 else "unlabelled"
            save(Image.fromarray(scene.astype(np.uint8)), folder / home / f"{label}_{index}.png")
    return folder


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


def zoomed(root, vit, zoom, **options):
    host, data = SimGCD(backbone=vit), make_data(root, zoom=zoom, **options)
    host.use(data, Processor.choose("cpu", "32-true"))
    fit_descriptor(host)
    return data


def boxes_in_pixels(data):
    boxes = [data.prediction_view().boxes[row] for row in range(len(data.table()))]
    return np.array(boxes) * [WIDTH, HEIGHT, WIDTH, HEIGHT]


def test_a_square_holds_the_large_blobs_and_stays_in_the_frame():
    mask = np.zeros((10, 10), dtype=bool)
    assert square_around(mask, 2) == (0, 0, 1, 1)
    mask[3:7, 9], mask[3:7, 8], mask[0, 0] = True, True, True
    assert square_around(mask, 2) == pytest.approx((0.77, 0.27, 1, 0.73))


def test_a_small_strong_blob_wins_over_a_time_stamp_and_faint_ground():
    depth = np.full((16, 16), -0.1)
    depth[0], depth[11:], depth[4:7, 9:12] = 1, 0.2, 3
    rows, columns = np.nonzero(strongest_blob(depth))
    assert (rows.mean(), columns.mean()) == (5, 10)
    assert not strongest_blob(-np.ones((16, 16))).any()


def test_each_box_is_a_square_around_its_object(scenes, vit):
    data = zoomed(scenes, vit, "object")
    for path, (left, top, right, bottom) in zip(
        data.table().images, boxes_in_pixels(data), strict=True
    ):
        x, y = place(*map(int, path.stem.split("_")))
        assert right - left == pytest.approx(bottom - top, abs=0.1)
        assert right - left < 2 * SIDE
        assert (left + right) / 2 == pytest.approx(x + SIDE / 2, abs=WIDTH / 8)
        assert (top + bottom) / 2 == pytest.approx(y + SIDE / 2, abs=HEIGHT / 8)


def test_the_control_is_centred_and_of_the_same_mean_size(scenes, vit):
    objects = boxes_in_pixels(zoomed(scenes, vit, "object"))
    side = (objects[:, 2] - objects[:, 0]).mean()
    expected = np.array([WIDTH - side, HEIGHT - side, WIDTH + side, HEIGHT + side]) / 2
    assert np.abs(boxes_in_pixels(zoomed(scenes, vit, "centre")) - expected).max() < 0.1


def test_the_boxes_do_not_depend_on_the_token_cache(scenes, vit):
    streamed = zoomed(scenes, vit, "object", cached_views=0, cache_dir="other")
    assert (boxes_in_pixels(streamed) == boxes_in_pixels(zoomed(scenes, vit, "object"))).all()


def test_a_second_run_judges_the_zoom_without_the_frozen_blocks(scenes, vit, monkeypatch):
    first = boxes_in_pixels(zoomed(scenes, vit, "object"))
    monkeypatch.delattr("partco_lightning.backbones.Backbone.prefix")
    assert (boxes_in_pixels(zoomed(scenes, vit, "object")) == first).all()


def test_it_switches_itself_off_where_the_ground_tells_the_classes(tmp_path, vit, capsys):
    data = zoomed(write_scenes(tmp_path / "scenes", told_by="ground"), vit, "object")
    assert data.prediction_view() == CENTRE
    assert "tell their classes apart less well" in capsys.readouterr().err


def test_zoomed_batches_differ_only_in_some_second_views(scenes):
    table, zooms = make_data(scenes).table(), [View("box", 0), View("box", 1)]
    plain, zooming = (
        HalfLabelledBatches(table, 48, "whole", 2, seed=0, zoomed=views).draw(0, 0)
        for views in ([], zooms)
    )
    assert (plain.rows, plain.views[0]) == (zooming.rows, zooming.views[0])
    changed = [b for a, b in zip(plain.views[1], zooming.views[1], strict=True) if a != b]
    assert set(changed) == set(zooms)
    assert 16 <= len(changed) <= 32


def features_in_boxes(results, data, view):
    box_of = dict(zip(data.table().paths, view.boxes, strict=False))
    files = [data.root / path for path in results.paths]
    return Embedder("run")(files, boxes=[box_of[path] for path in results.paths])


def assert_the_checkpoint_alone_gives(by_hand, results, scenes):
    shutil.rmtree("cache")
    files = [scenes / path for path in results.paths]
    np.testing.assert_allclose(results.embedder()(files), by_hand, atol=1e-5)
    again = Results(predict("run", scenes))
    order = [again.paths.index(row["path"]) for row in rows("run")]
    np.testing.assert_allclose(again.embeddings[order], by_hand[: len(order)], atol=1e-4)


def test_a_run_answers_by_the_object_and_its_checkpoint_alone_finds_it_again(
    scenes, vit, monkeypatch
):
    monkeypatch.setattr("partco_lightning.hardware.has_bfloat16", lambda _: False)
    flags = ["--config", "tuned.yaml", *small(vit, scenes), "--model.num_classes", 4]
    flags += ["--data.zoom", "object", "--partco.weight", 0]
    partco("fit", *flags, "--out", "run")
    partco("fit", *flags, "--out", "resumed", "--trainer.max_steps", 3)
    partco("fit", "--ckpt_path", "resumed")
    assert same_weights(*(checkpoint(run)["state_dict"] for run in ("run", "resumed")))

    with Image.open("run/diagnostics/crops.png") as sheet:
        is_bright = np.array(sheet.convert("L"))[:260, :128] > 150
    assert is_bright[:128].mean() == pytest.approx(SIDE**2 / (WIDTH * HEIGHT), abs=0.02)
    assert is_bright[132:].mean() > 0.2

    data, results = zoomed(scenes, vit, "object"), Results("run")
    by_hand = features_in_boxes(results, data, data.prediction_view())
    np.testing.assert_allclose(results.embeddings, by_hand, atol=0.01)
    assert_the_checkpoint_alone_gives(by_hand, results, scenes)


def test_the_part_is_the_one_that_the_class_token_attends_to(vit, monkeypatch):
    """The object has four quarters, each with a token of its own, on a plain ground."""
    backbone, parts = Backbone(vit), torch.zeros(24, 8, 8, dtype=torch.long)
    parts[:, 2:6, 2:6] = torch.tensor([[1, 2], [3, 4]]).kron(torch.ones(2, 2, dtype=torch.long))
    looks = torch.eye(backbone.dim)[:5]
    looks[1:, 5] = 3
    patches = looks[parts] + 0.01 * torch.randn(*parts.shape, backbone.dim)
    tokens = F.pad(patches.flatten(1, 2), (0, 0, backbone.num_prefix_tokens, 0))
    monkeypatch.setattr(backbone, "patch_tokens", lambda _: patches)
    for part in (2, 3):
        attention = ((parts > 0).float() + (parts == part))[:, None]
        monkeypatch.setattr(backbone, "attention", lambda _, given=attention: given)
        found = ObjectMask.of_attended_part(backbone, tokens)(backbone, tokens)
        assert (found == (parts == part).numpy()).all()


def test_a_run_answers_by_the_mean_of_object_and_part_also_from_its_checkpoint(
    scenes, vit, monkeypatch
):
    monkeypatch.setattr("partco_lightning.hardware.has_bfloat16", lambda _: False)
    flags = [*small(vit, scenes), "--model.num_classes", 4, "--data.zoom", "part"]
    partco("fit", *flags, "--partco.weight", 0, "--out", "run")
    data, results = zoomed(scenes, vit, "part"), Results("run")
    of_object, of_part = (features_in_boxes(results, data, view) for view in data.views)
    assert np.abs(of_object - of_part).max() > 0.02
    by_hand = F.normalize(torch.tensor(of_object + of_part)).numpy()
    np.testing.assert_allclose(results.embeddings, by_hand, atol=0.005)
    assert_the_checkpoint_alone_gives(by_hand, results, scenes)


def test_the_benchmarks_control_answers_by_the_object_and_its_middle(scenes, vit, monkeypatch):
    monkeypatch.setattr("partco_lightning.hardware.has_bfloat16", lambda _: False)
    control = ["--model", "benchmarks.middle_crop.AtTheMiddle", "--data.zoom", "part"]
    flags = [*small(vit, scenes, epochs=0), "--model.num_classes", 4, "--model.whiten", "false"]
    partco("fit", *control, *flags, "--partco.weight", 0, "--out", "run")
    data, results = zoomed(scenes, vit, "part"), Results("run")
    count = len(data.table())
    objects, parts = (np.array([view.boxes[row] for row in range(count)]) for view in data.views)
    moved = moved_to_the_middle(parts, objects)
    assert np.abs(moved - parts).max() > 0.05
    views = data.views[0], View("box", boxes=Boxes(moved, count))
    by_hand = F.normalize(torch.tensor(sum(features_in_boxes(results, data, v) for v in views)))
    np.testing.assert_allclose(results.embeddings, by_hand, atol=0.005)


def test_the_forecast_counts_crops_that_an_earlier_run_did_not_cache(scenes, vit, capsys):
    def stored():
        return sum(file.stat().st_size for file in Path("cache/tokens").rglob("*.safetensors"))

    flags = [*small(vit, scenes, epochs=1), "--model.num_classes", 4, "--partco.weight", 0]
    partco("fit", *flags, "--out", "plain")
    for run in ("cold", "warm"):
        before, _ = stored(), capsys.readouterr()
        partco("fit", *flags, "--data.zoom", "part", "--out", run)
        needed = float(re.search(r"This needs ([\d.]+) MB", capsys.readouterr().err)[1])
        assert needed == pytest.approx((stored() - before) / 1e6, abs=0.06)
        assert (needed > 0) == (run == "cold")


def test_a_run_renews_only_the_boxes_that_it_uses(scenes, vit):
    flags = [*small(vit, scenes, epochs=0), "--model.num_classes", 4, "--data.zoom", "part"]
    partco("fit", *flags, "--out", "first")
    used, unused = list(Path("cache/boxes").iterdir()), Path("cache/boxes", "a" * 20)
    unused.mkdir()
    for folder in (*used, unused):
        os.utime(folder, (0, 0))
    partco("fit", *flags, "--out", "second")
    partco("cache", "--prune", "--cache-dir", "cache")
    assert len(used) == 2
    assert set(Path("cache/boxes").iterdir()) == set(used)


def test_a_module_that_is_no_host_is_told_so(scenes):
    class Foreign(LightningModule):
        def training_step(self, batch, _):
            return torch.zeros((), requires_grad=True)

        def configure_optimizers(self):
            return None

    with pytest.raises(PartCoError, match="only subclasses of Host"):
        make_trainer().fit(Foreign(), datamodule=make_data(scenes, zoom="object", image_size=SIZE))
