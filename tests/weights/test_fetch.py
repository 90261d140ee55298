from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, file_download, hf_hub_download

from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.errors import InputError
from gn_plugins.weights.fetch import fetch

from .file_server import BODY

FILTERS = torch.rand(2, 3, 7, 7)
WEIGHTS = safetensors.torch.save({"conv1.weight": FILTERS})


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Before 1.0, the hub's client keeps a copy of it here.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return server


def test_a_download_shows_progress_and_happens_once(server, capsys):
    paths = [fetch(f"{server.url}/model.pth") for _ in range(2)]
    assert paths[0] == paths[1]
    assert paths[0].read_bytes() == BODY
    assert len(server.requests) == 1
    assert "model.pth: 100%" in capsys.readouterr().err


def test_urls_with_one_file_name_do_not_share_a_copy(server):
    assert fetch(f"{server.url}/a/model.pth") != fetch(f"{server.url}/b/model.pth")


def test_a_broken_transfer_leaves_nothing_behind(server, tmp_path):
    server.limit = 1000
    with pytest.raises(InputError, match="broke off"):
        fetch(f"{server.url}/model.pth")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    server.limit = None
    assert fetch(f"{server.url}/model.pth").read_bytes() == BODY


@pytest.mark.parametrize(
    "bad", [b"<html>Sign in to this network</html>", WEIGHTS[:-9], b""], ids=len
)
def test_a_bad_download_is_not_kept(server, bad):
    url = f"{server.url}/model.pth"
    server.files["model.pth"] = bad
    with pytest.raises(InputError, match="repeat the command"):
        read_weights(url)
    server.files["model.pth"] = WEIGHTS
    assert torch.equal(read_weights(url).tensors["stem.conv1.weight"], FILTERS)


def test_deleting_the_file_that_the_message_names_mends_the_hubs_cache(hub):
    hub.files = {"model.safetensors": WEIGHTS}
    fetch("hf://org/name").write_bytes(WEIGHTS[:-9])
    with pytest.raises(InputError, match="Delete it") as refusal:
        read_weights("hf://org/name")
    Path(str(refusal.value).partition(" is truncated")[0]).unlink()
    assert torch.equal(read_weights("hf://org/name").tensors["stem.conv1.weight"], FILTERS)


def test_a_wrong_url_is_reported(server):
    with pytest.raises(InputError, match="HTTP 404"):
        fetch(f"{server.url}/other.pth")


def test_without_a_connection_the_message_says_what_to_do(hub):
    hub.shutdown()
    hub.server_close()
    for source in (f"{hub.url}/model.pth", "hf://org/name"):
        with pytest.raises(InputError, match=r"Cannot download.*give its path instead"):
            fetch(source)


def test_a_hub_model_comes_with_its_config_and_then_needs_no_connection(hub):
    hub.files = {"pytorch_model.bin": BODY, "config.json": b"{}"}
    path = fetch("hf://org/name")
    assert path.read_bytes() == BODY
    assert path.with_name("config.json").is_file()
    hub.downloads = 0
    assert fetch("hf://org/name") == path
    assert hub.downloads == 0
    hub.shutdown()
    hub.server_close()
    assert fetch("hf://org/name") == path


@pytest.mark.parametrize("name", ["hf://org/name", "hf://org/name@main", "hf://timm/name"])
@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.safetensors"])
def test_a_new_upload_replaces_the_cached_one(hub, name, file):
    hub.files = {"pytorch_model.bin": b"old"}
    assert fetch(name).read_bytes() == b"old"
    hub.files = {file: b"new", "config.json": b"{}"}
    assert fetch(name).read_bytes() == b"new"
    assert fetch(name).with_name("config.json").read_bytes() == b"{}"
    hub.shutdown()
    hub.server_close()
    assert fetch(name).read_bytes() == b"new"


def test_a_hub_file_can_be_named(hub):
    with pytest.raises(InputError, match="hf://org/name/FILE"):
        fetch("hf://org/name")
    assert fetch("hf://org/name/model.pth").read_bytes() == BODY


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("@v1.0/model.pth", "v1.0"),
        ("@refs/pr/3/model.pth", "refs%2Fpr%2F3"),
        ("@a%2Fb/model.pth", "a%2Fb"),
    ],
)
def test_a_revision_is_asked_for(hub, name, asked):
    assert fetch(f"hf://org/name{name}").read_bytes() == BODY
    assert hub.requests and all(f"/org/name/resolve/{asked}/" in path for path in hub.requests)


def test_weights_that_timm_cached_are_read_offline_with_timms_own_config(hub, monkeypatch):
    hub.files = {
        "model.safetensors": safetensors.torch.save({"conv1.weight": torch.ones(2, 3, 7, 7)})
    }
    for name in ("timm/resnet50.tv_in1k", "timm/resnetblur50.bt_in1k", "org/name"):
        hf_hub_download(name, "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.shutdown()
    hub.server_close()
    assert read_weights("hf://timm/resnet50.tv_in1k").settings["MODEL.PIXEL_MEAN"] == [
        123.675,
        116.28,
        103.53,
    ]
    with pytest.raises(InputError, match="other than a plain ResNet"):
        read_weights("hf://timm/resnetblur50.bt_in1k")
    with pytest.raises(InputError, match="Cannot download"):  # Its config.json may say anything.
        read_weights("hf://org/name")


def test_a_wrong_hub_name_is_reported(hub):
    hub.files = {}
    with pytest.raises(InputError, match="no model org/name"):
        fetch("hf://org/name")


@pytest.mark.parametrize(
    ("source", "cached"),
    [
        (
            "catalog://ImageNetPretrained/FAIR/R-50-GN",
            "detectron/ImageNetPretrained/47261647/R-50-GN.pkl",
        ),
        (
            "detectron2://ImageNetPretrained/MSRA/R-50.pkl",
            "detectron2/ImageNetPretrained/MSRA/R-50.pkl",
        ),
    ],
)
def test_detectron2s_cache_is_reused(tmp_path, monkeypatch, source, cached):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "gn_plugins.weights.fetch.urlopen", lambda *_, **__: pytest.fail("downloaded")
    )
    (tmp_path / cached).parent.mkdir(parents=True)
    (tmp_path / cached).touch()
    assert fetch(source) == tmp_path / cached


def test_a_run_folder_stands_for_its_final_model(tmp_path):
    with pytest.raises(InputError, match=r"no model_final\.pth"):
        fetch(str(tmp_path))
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "model_final.pth").touch()
    assert fetch(str(tmp_path)) == tmp_path / "model_final.pth"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("timm/resnet18", "no weights file.*hf://"),
        ("hf://resnet18", "hf://org/name"),
        ("catalog://ImageNetPretrained/FAIR/R-51-GN", "FAIR/R-50-GN"),
        ("open-mmlab://detectron/resnet50_gn", "Give a path"),
    ],
)
def test_bad_names_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        fetch(source)
