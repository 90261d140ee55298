import hashlib
import os
import random
import re
import threading
from dataclasses import replace
from http.server import HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data.datasets import register_coco_instances
from hypothesis import settings

from gn_plugins.cli import main
from gn_plugins.data.synthetic.files import write_motions, write_scenes
from gn_plugins.ops.backends import BACKENDS
from gn_plugins.weights.published import PUBLISHED

from .support import DETECTOR, VIDEO_MODEL, results
from .weights.file_server import BODY, Handler

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests of the trained detector as slow, since the first of them trains it."""
    for item in items:
        if "detection_run" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data that GN_TEST_DATA names."""
    if not os.environ.get("GN_TEST_DATA"):
        pytest.skip("GN_TEST_DATA is not set")
    return Path(os.environ["GN_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", params=["cpu", *["cuda"] * torch.cuda.is_available()])
def device(request):
    """Each kind of device that is present. TF32 is off, so that fp32 results agree closely."""
    torch.backends.cudnn.allow_tf32 = False
    yield request.param
    if request.param == "cuda" and "kernels" in BACKENDS:
        assert not BACKENDS["kernels"].given_up, "a kernel was wrong, and torch stood in for it"


@pytest.fixture
def on_device(device):
    """Makes each device in turn the one that new tensors and layers are on."""
    with torch.device(device):
        yield


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["GN_PLUGINS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """As in the processes that tests start, so that results can be compared bit for bit."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers every time, whichever tests ran before it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(
        tmp_path_factory.mktemp("scenes") / "train.json", 7, 0, [(64, 64), (64, 96), (96, 64)]
    )


@pytest.fixture(scope="session")
def registered_scenes(scenes):
    """The name by which detectron2's own loaders and evaluators know them."""
    register_coco_instances("registered_scenes", {}, str(scenes), str(scenes.parent))
    return "registered_scenes"


@pytest.fixture(scope="session")
def motions(tmp_path_factory):
    return write_motions(tmp_path_factory.mktemp("motions"), 2, 0, frames=20, side=48)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert returned == status, err
        return err if status else out + err

    return run


@pytest.fixture(scope="session")
def detection_run(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "detection"
    data = ["--train", str(scenes), "--val", str(scenes), "--out", str(run)]
    assert main(["train", *DETECTOR, *data, "SOLVER.MAX_ITER=150", "SOLVER.BASE_LR=0.006"]) == 0
    # Or tests would compare zeros.
    assert min(results(run)[kind]["AP"] for kind in ("bbox", "segm")) > 1
    return run


@pytest.fixture(scope="session")
def video_run(motions, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "video"
    data = ["--train", str(motions), "--val", str(motions), "--out", str(run)]
    assert main(["train", *VIDEO_MODEL, *data, "SOLVER.MAX_ITER", "4"]) == 0
    return run


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("GN_PLUGINS_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.limit = {"model.pth": BODY}, [], None
        server.downloads = 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Names a file by its checksum, as its publisher does, and puts it into the table."""
    monkeypatch.chdir(tmp_path)

    def rename(name, path):
        row = PUBLISHED[name]
        folder, _, file = row.address.rpartition("/")
        if row.hash:
            digest = hashlib.new(row.hash, path.read_bytes()).hexdigest()
            file = re.sub(r"[0-9a-f]{6,}(?=\.)", lambda old: digest[: len(old[0])], file)
        monkeypatch.setitem(PUBLISHED, name, replace(row, address=f"{folder}/{file}"))
        return path.rename(tmp_path / file)

    return rename
