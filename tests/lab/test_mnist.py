import bz2
import gzip
import hashlib
import io
import lzma
import pickle
import struct
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from nesterov.lab.errors import LabError
from nesterov.lab.reproduce import mnist
from nesterov.lab.reproduce.mnist import sources, table

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 28, 28), dtype=np.uint8)
IMAGES[:, 0, 0] = IMAGES[:, -1, -1] = 0
ROWS, LABELS = IMAGES.reshape(6, 784), np.arange(6)
LABELLED = np.column_stack([LABELS, ROWS])
PIXEL_NAMES = ",".join(f"pixel{number}" for number in range(784))
NUMBERS = ",".join(map(str, range(784)))


def idx(count=6, magic=0x803, side=28):
    return struct.pack(">4I", magic, count, side, side) + IMAGES.tobytes()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def npy_header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def csv(rows, header="", **options):
    buffer = io.BytesIO()
    np.savetxt(buffer, rows, **{"fmt": "%d", "delimiter": ",", "header": header, "comments": ""} | options)
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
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
    "packed/train-images-idx3-ubyte": gzip.compress(idx()),
    "unpacked/train-images-idx3-ubyte.gz": idx(),
    "twice/train-images-idx3-ubyte.gz": gzip.compress(gzip.compress(idx())),
    "TRAIN-IMAGES-IDX3-UBYTE.GZ": gzip.compress(idx()),
    "train-images-idx3-ubyte (1).gz": gzip.compress(idx()),
    "train-images-idx3-ubyte.bz2": bz2.compress(idx()),
    "archive/train-images-idx3-ubyte/train-images-idx3-ubyte": idx(),
    "archive.zip": zipped({"a/train-images.idx3-ubyte": idx(), "__MACOSX/a/._train-images.idx3-ubyte": b"?"}),
    "digit-recognizer.zip": zipped({"train.csv": csv(LABELLED), "test.csv": csv(ROWS[:1]), "sample.csv": b"1,2"}),
    "MNIST.NPZ": npz(X_train=ROWS, y_train=LABELS, X_valid=ROWS[:1]),
    "unnamed.npz": npz(arr_0=IMAGES[..., None], arr_1=LABELS),
    "scaled.npz": npz(images=(IMAGES[:, None] / 255).astype(np.float16), labels=LABELS),
    "by-256.npz": npz(data=ROWS / 256),
    "digits.npy": npy(np.asfortranarray(ROWS.astype(np.int64))),
    "train.csv": csv(LABELLED, f"label,{PIXEL_NAMES}"),
    "mnist_train.csv.xz": lzma.compress(csv(LABELLED)),
    "label-last/mnist.csv": csv(np.column_stack([ROWS, LABELS])),
    "pixels.csv": csv(ROWS),
    "named.csv": csv(ROWS, PIXEL_NAMES),
    "numbered.csv": csv(ROWS, NUMBERS),
    "numbered-label/train.csv": csv(LABELLED, f"{NUMBERS},784"),
    "indexed.csv": csv(np.column_stack([LABELS, LABELLED]), f",class,{NUMBERS}"),
    "fractions.csv": csv(ROWS / 255, fmt="%.18e", delimiter=" "),
    "excel.csv": b"\xef\xbb\xbfDigits\r\n\r\n" + csv(LABELLED, delimiter=";", newline=";\r\n") + b";;;\r\n",
    "sorted.csv": csv(ROWS[:, np.argsort(PIXEL_NAMES.split(","))], ",".join(sorted(PIXEL_NAMES.split(",")))),
    "quoted.csv": csv(LABELLED, fmt='"%d"'),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_reads_a_file_and_the_folder_above_it(tmp_path, name):
    file = put(tmp_path / name, LAYOUTS[name])
    np.testing.assert_array_equal(mnist.read(file), IMAGES)
    np.testing.assert_array_equal(mnist.read(tmp_path), IMAGES)


FAULTS = {
    "empty": (b"", "it is empty"),
    "labels": (idx(magic=0x801), "not an IDX file of images"),
    "error-page": (b"<html>403 Forbidden</html>", "not an IDX, NumPy or zip file, nor a table"),
    "truncated": (idx()[:-1], "claims 6 images but it holds 5"),
    "boastful": (idx(count=60_000), "claims 60,000 images but it holds 6"),
    "absurd": (idx(count=2**32 - 1), "the limit is 1,000,000"),
    "modest": (idx(count=5), "holds more than the 5"),
    "large": (idx(side=32), r"shape \(32, 32\)"),
    "truncated.gz": (gzip.compress(idx())[:-40], "ended before"),
    "truncated.npz": (npz(x_train=IMAGES)[:-40], "not a zip file"),
    "other.npz": (npz(weights=LABELS), "no IDX, NumPy or CSV file .* only weights.npy"),
    "two.npz": (npz(a=IMAGES, b=IMAGES[:2]), "several data sets; give .*a.npy or .*b.npy"),
    "centred.npz": (npz(x_train=IMAGES / 127.5 - 1), "run from -1 to 1"),
    "normalised.npz": (npz(x_train=IMAGES / 78.5), "not among 256 grey levels"),
    "pickled.npz": (npz(x_train=ROWS.astype(object)), "Object arrays cannot be loaded"),
    "absurd.npz": (zipped({"x_train.npy": npy_header((10**9, 784))}), "the limit is 1,000,000"),
    "mnist.pkl.gz": (gzip.compress(pickle.dumps(IMAGES)), "it is a pickle"),
    "zeros.csv": (csv(np.column_stack([0 * LABELS, ROWS])), "its first column or its last"),
    "cut.csv": (csv(LABELLED)[:-100], "785 columns, but line 6 has 7.."),
    "typo.csv": (b"O" + csv(ROWS)[1:], "line 1 has 'O' in column 1"),
    "bright.csv": (csv(ROWS.astype(int) * 2), "run from 0 to 510"),
    "wide.csv": (csv(np.column_stack([LABELS, LABELLED])), "786 columns, and no header"),
    "narrow.csv": (csv(LABELLED[:, :-1]), "a label and only 783 pixels"),
    "narrow-named.csv": (csv(LABELLED[:, :-1], f"label,{PIXEL_NAMES}".removesuffix(",pixel783")), "names 783 pixels"),
    "nan.csv": (b"nan" + csv(LABELLED)[1:], "line 1 has a value that is not finite"),
    "header.csv": (PIXEL_NAMES.encode(), "a header but no images"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(tmp_path, name):
    content, cause = FAULTS[name]
    with pytest.raises(LabError, match=f"{name}[^ ]*: .*{cause}") as caught:
        mnist.read(put(tmp_path / name, content))
    assert "\n" not in str(caught.value)


def test_a_folder_must_hold_exactly_one_data_set(tmp_path):
    with pytest.raises(LabError, match="holds no IDX"):
        mnist.read(tmp_path)
    put(tmp_path / "MNIST/raw/train-images-idx3-ubyte", idx())
    put(tmp_path / "MNIST/raw/train-images-idx3-ubyte.gz", gzip.compress(idx()))
    put(tmp_path / "MNIST/raw/t10k-images-idx3-ubyte", idx(count=0)[:16])
    put(tmp_path / "results.csv", b"optimizer,seed")
    np.testing.assert_array_equal(mnist.read(tmp_path), IMAGES)
    put(tmp_path / "FashionMNIST/raw/train-images-idx3-ubyte", idx()[:-1] + b"x")
    with pytest.raises(LabError, match="several data sets"):
        mnist.read(tmp_path)


def test_a_table_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MOST_IMAGES", 6)
    np.testing.assert_array_equal(mnist.read(put(tmp_path / "train.csv", csv(ROWS, PIXEL_NAMES))), IMAGES)
    with pytest.raises(LabError, match="more rows than the limit of 6"):
        mnist.read(put(tmp_path / "train.csv", b"typo" + csv(ROWS) + csv(ROWS[:1])))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that a local server offers in place of MNIST."""
    file = put(tmp_path / "site/mnist.npz", npz(x_train=IMAGES))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=file.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(sources, "URL", f"http://127.0.0.1:{server.server_port}/mnist.npz")
        monkeypatch.setattr(sources, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
        monkeypatch.setattr(sources.pooch, "os_cache", lambda name: tmp_path / "cache")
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
