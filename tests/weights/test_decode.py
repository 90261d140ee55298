import argparse
import datetime
import io
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.errors import InputError
from gn_plugins.weights.read import read_tensor_file

WRITERS = {
    "torch": torch.save,
    "old torch": lambda contents, path: torch.save(
        contents, path, _use_new_zipfile_serialization=False
    ),
    "safetensors": safetensors.torch.save_file,
    "pickle 2": lambda contents, path: path.write_bytes(
        pickle.dumps(as_arrays(contents), protocol=2)
    ),
    "pickle 5": lambda contents, path: path.write_bytes(
        pickle.dumps(as_arrays(contents), protocol=5)
    ),
}


def as_arrays(contents):
    return {
        name: value.numpy() if torch.is_tensor(value) else value for name, value in contents.items()
    }


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


@pytest.mark.parametrize("kind", WRITERS)
def test_the_contents_tell_the_format_and_truncation_is_noticed(path, kind):
    tensor = torch.rand(1000)
    WRITERS[kind]({"x": tensor}, path)
    np.testing.assert_array_equal(read_tensor_file(path)["x"], tensor)

    whole = path.read_bytes()
    for length in (0, 20, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            read_tensor_file(path)


def test_a_flipped_byte_is_noticed(path):
    tensor = torch.rand(1000)
    torch.save({"x": tensor}, path)
    data = bytearray(path.read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 100] ^= 1
    path.write_bytes(data)
    assert not torch.equal(torch.load(path)["x"], tensor)
    with pytest.raises(InputError, match="damaged"):
        read_tensor_file(path)


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "safetensors"])
def test_code_is_refused_and_not_run(path, tmp_path, kind):
    WRITERS[kind]({"x": MakesAFolder(tmp_path / "ran")}, path)
    with pytest.raises(InputError, match=r"mkdir.*could run code"):
        read_tensor_file(path)
    assert not (tmp_path / "ran").exists()


def test_a_python_2_pickle_is_read(path):
    array = np.array([1.5, -2.25], dtype="<f4")
    # Python 2 wrote an array's bytes as a str, which is not valid ASCII or UTF-8.
    path.write_bytes(
        b"\x80\x02}U\x01xcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x08"
        + array.tobytes()
        + b"tbs."
    )
    np.testing.assert_array_equal(read_tensor_file(path)["x"], array)


def test_what_trainers_save_beside_the_tensors_is_no_obstacle(path):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(2))], lr=0.1)
    extras = {"args": argparse.Namespace(lr=1), "best": np.float64(0.5), "log": np.arange(3)}
    extras |= {"torch": torch.__version__, "out": path, "saved": datetime.datetime(2020, 1, 1)}
    torch.save(extras | {"optimizer": optimizer.state_dict()}, path)
    contents = read_tensor_file(path)
    assert contents["optimizer"] == optimizer.state_dict()
    assert contents["best"] == 0.5
    assert contents["torch"] == torch.__version__


def test_a_whole_archive_that_torch_cannot_read_is_not_called_damaged(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/version", "99")
    with pytest.raises(InputError, match="valid zip archive"):
        read_tensor_file(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_program_is_refused(path):
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), path)
    with pytest.raises(InputError, match="is a TorchScript program"):
        read_tensor_file(path)


def empty_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<html>Sign in</html>", "not a weights file"),
        (bytes(2048), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (empty_tar(), "tar archive"),
        (pickle.dumps([1, 2]), "holds a list"),
        (pickle.dumps({}), "no tensors"),
        (pickle.dumps({"features.0.weight": np.ones(2)}), r"no plain ResNet.*features\.0\.weight"),
    ],
    ids=["html", "zeros", "lfs", "tar", "list", "empty", "vgg"],
)
def test_other_files_are_refused(path, data, message):
    path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_weights(str(path))
