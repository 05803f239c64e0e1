"""Backbones by name, from a stand-in for Hugging Face that notes each request."""

import hashlib
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from huggingface_hub import constants

from partco_lightning import Embedder, PartCoError
from partco_lightning.backbones import Backbone
from partco_lightning.results.backbone_export import export_backbone
from tests.backbones import families
from tests.support.commands import checkpoint, partco, small


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        name, _, file = self.path.partition("/resolve/main/")
        model = self.server.root / name.lstrip("/")
        status, code, content = 200, "", b""
        if self.server.failure:
            status, code = self.server.failure
        elif not model.is_dir():
            status, code = 404, "RepoNotFound"
        elif not (model / file).is_file():
            status, code = 404, self.server.code_of_absence
        else:
            content = (model / file).read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.failure = tmp_path / "hub", [], None
    server.code_of_absence = "EntryNotFound"
    (server.root / "lab").mkdir(parents=True)
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("family", "name"),
    [("clip", "lab/model"), ("open_clip", "lab/model"), ("open_clip", "hf-hub:lab/model")],
)
def test_a_name_is_downloaded_and_then_loads_while_the_hub_is_down(hub, family, name):
    saved, pixels = families.write(family, hub.root / "lab/model"), torch.randn(2, 3, 32, 32)
    first = Backbone(name)
    torch.testing.assert_close(first(pixels), saved.tokens(pixels)[0], atol=2e-5, rtol=0)
    assert first.mean == families.MEAN
    hub.failure, hub.requests = (503, ""), []
    assert Backbone(name).prefix_fingerprint() == first.prefix_fingerprint()
    assert len(hub.requests) == 1


@pytest.mark.parametrize("name", ["dino-vitb16", "vit"])
def test_a_vit_whose_preprocessor_cannot_be_fetched_is_not_guessed_at(hub, name):
    families.write("vit", hub.root / "lab" / name)
    Backbone(f"lab/{name}")
    for cached in Path("downloads").rglob("preprocessor_config.json"):
        cached.unlink()
    hub.failure = (503, "")
    if name == "vit":
        with pytest.raises(PartCoError, match="did not serve it"):
            Backbone("lab/vit")
    else:
        assert Backbone(f"lab/{name}").mean == (0.485, 0.456, 0.406)


def test_a_fault_of_the_http_client_is_not_blamed_on_the_model(hub, monkeypatch):
    def download(*_, **__):
        raise OverflowError("timeout is too large")

    families.write("vit", hub.root / "lab/model")
    monkeypatch.setattr("partco_lightning.backbones.repository.hf_hub_download", download)
    with pytest.raises(PartCoError, match=r"did not serve it \(OverflowError\)"):
        Backbone("lab/model")


def test_a_mirror_need_not_say_what_it_lacks(hub):
    hub.code_of_absence = ""
    families.write("open_clip", hub.root / "lab/model")
    assert Backbone("lab/model").mean == families.MEAN


def test_open_clips_weights_serve_where_a_config_has_none_of_its_own(hub):
    families.write("open_clip", hub.root / "lab/model")
    (hub.root / "lab/model/config.json").write_text('{"model_type": "clip"}')
    assert Backbone("lab/model").dim == 32


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (None, "no model on Hugging Face. Check its spelling"),
        ((403, "GatedRepo"), "Accept its licence"),
        ((503, ""), r"did not serve it \(HTTP 503\)"),
    ],
)
def test_a_name_that_is_not_served_fails_after_one_request(hub, failure, message):
    hub.failure = failure
    with pytest.raises(PartCoError, match=message):
        Backbone("lab/mistyped")
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nonsense", "form owner/model. Use a name such as"),
        ("", "form owner/model"),
        pytest.param("x" * 5000, "form owner/model", id="long"),
        ("dinov2-small", "Did you mean facebook/dinov2-small?"),
        ("vit_base_pach16_224.dino", "Did you mean vit_base_patch16_224.dino?"),
        ("timm/vit_base_patch16_224.dinno", "Did you mean vit_base_patch16_224.dino?"),
        ("./gone", "does not exist"),
        ("~nobody-here/gone", "does not exist"),
        ("models/gone.pth", "does not exist"),
        ("models/vit/gone", "does not exist"),
    ],
)
def test_what_cannot_be_a_name_fails_without_a_request(hub, name, message):
    with pytest.raises(PartCoError, match=message):
        Backbone(name)
    assert hub.requests == []


def test_a_record_cannot_make_timm_download(hub):
    with pytest.raises(PartCoError, match="has no model"):
        Backbone({"timm": "hf-hub:lab/model", "arguments": {}})
    Backbone({"timm": "test_vit.r160_in1k", "arguments": {"pretrained": True}})
    assert hub.requests == []


def test_a_checkpoint_opens_without_its_backbones_name(hub, photos):
    families.write("siglip", hub.root / "lab/model")
    flags = [*small("lab/model", photos, epochs=0), "--model.num_classes", 6]
    partco("fit", *flags, "--out", "run")
    shutil.rmtree("downloads")
    saved = checkpoint("run")
    saved["hyper_parameters"]["backbone"] = "lab/nonsense"
    torch.save(saved, "run/last.ckpt")
    hub.requests = []
    partco("predict", "--ckpt_path", "run", "--trainer.precision", "32-true")
    assert Embedder("run")(sorted(photos.rglob("*.png"))[:2]).shape == (2, 32)
    export_backbone("run", "exported")
    assert Path("run/predict/predictions.csv").exists()
    assert hub.requests == []
