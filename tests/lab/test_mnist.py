import gzip
import hashlib
import io
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from nesterov.lab.errors import LabError
from nesterov.lab.reproduce import mnist

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 28, 28), dtype=np.uint8)


def idx(count=6, magic=0x803, side=28):
    return struct.pack(">4I", magic, count, side, side) + IMAGES.tobytes()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


LAYOUTS = {
    "train-images-idx3-ubyte": idx(),
    "train-images.idx3-ubyte": idx(),
    "train-images-idx3-ubyte.gz": gzip.compress(idx()),
    "train-images.idx3-ubyte.gz": gzip.compress(idx()),
    "train-images-idx3-ubyte/train-images.idx3-ubyte": idx(),
    "raw/train-images-idx3-ubyte": idx(),
    "MNIST/raw/train-images-idx3-ubyte": idx(),
    "FashionMNIST/raw/train-images-idx3-ubyte.gz": gzip.compress(idx()),
    "mnist.npz": npz(x_train=IMAGES, x_test=IMAGES[:1]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_reads_a_file_and_the_folder_above_it(tmp_path, name):
    file = put(tmp_path / name, LAYOUTS[name])
    np.testing.assert_array_equal(mnist.read(file), IMAGES)
    np.testing.assert_array_equal(mnist.read(tmp_path), IMAGES)


FAULTS = {
    "empty": (b"", "too short"),
    "labels": (idx(magic=0x801), "not an IDX file of images"),
    "error-page": (b"<html>403 Forbidden</html>", "not an IDX file of images"),
    "truncated": (idx()[:-1], "claims 6 images but it holds 5"),
    "boastful": (idx(count=60_000), "claims 60,000 images but it holds 6"),
    "absurd": (idx(count=2**32 - 1), "the limit is 1,000,000"),
    "modest": (idx(count=5), "holds more than the 5"),
    "large": (idx(side=32), r"shape \(32, 32\)"),
    "truncated.gz": (gzip.compress(idx())[:-40], "ended before"),
    "unpacked.gz": (idx(), "Not a gzipped file"),
    "truncated.npz": (npz(x_train=IMAGES)[:-40], "not a zip file"),
    "other.npz": (npz(weights=IMAGES), "no array named x_train"),
    "scaled.npz": (npz(x_train=IMAGES / 255), "float64, not uint8"),
    "pickled.npz": (npz(x_train=np.array([None])), "Object arrays cannot be loaded"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(tmp_path, name):
    content, cause = FAULTS[name]
    with pytest.raises(LabError, match=f"{name}: .*{cause}") as caught:
        mnist.read(put(tmp_path / name, content))
    assert "\n" not in str(caught.value)


def test_a_folder_must_hold_exactly_one_data_set(tmp_path):
    with pytest.raises(LabError, match="holds neither"):
        mnist.read(tmp_path)
    for name in ("MNIST", "FashionMNIST"):
        put(tmp_path / name / "raw/train-images-idx3-ubyte", idx())
    with pytest.raises(LabError, match="several data sets"):
        mnist.read(tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that a local server offers in place of MNIST."""
    file = put(tmp_path / "site/mnist.npz", npz(x_train=IMAGES))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=file.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mnist, "URL", f"http://127.0.0.1:{server.server_port}/mnist.npz")
        monkeypatch.setattr(mnist, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
        monkeypatch.setattr(mnist.pooch, "os_cache", lambda name: tmp_path / "cache")
        yield file
        server.shutdown()


def test_the_command_downloads_once(served, tmp_path, command):
    printed = command("reproduce", "--data", "mnist", "--optimizers", "sgd", "--epochs", 1, "--out", tmp_path)
    assert "5 images train and 1 validate" in printed
    served.unlink()
    np.testing.assert_array_equal(mnist.download(), IMAGES)


def test_a_download_with_the_wrong_checksum_is_not_kept(served, tmp_path):
    served.write_bytes(npz(x_train=IMAGES[::-1]))
    with pytest.raises(LabError, match="does not match the known hash"):
        mnist.download()
    assert not list((tmp_path / "cache").iterdir())


def test_a_failed_download_suggests_a_local_copy(served):
    served.unlink()
    with pytest.raises(LabError, match=r"--data PATH.*404"):
        mnist.download()
