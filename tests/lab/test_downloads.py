import gzip
import hashlib
from pathlib import Path

import pooch
import pytest
from downloads import fetch


def test_an_examples_data_is_fetched_once_and_checked_unpacked(tmp_path, monkeypatch):
    requests = []

    def serve(url, file, cache):
        requests.append(url)
        Path(file).write_bytes(gzip.compress(b"pixels"))

    monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path)
    monkeypatch.setattr(pooch, "HTTPDownloader", lambda: serve)
    for _ in range(2):
        assert fetch("mirror/a.gz", hashlib.sha256(b"pixels").hexdigest(), "a").read_bytes() == b"pixels"
    assert requests == ["mirror/a.gz"]
    with pytest.raises(ValueError, match="does not match"):
        fetch("mirror/b.gz", "0" * 64, "b")
    assert not (tmp_path / "b").exists()
