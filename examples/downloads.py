"""Fetches the examples' data into the user's cache, once, and checks it on every use."""

import gzip
from pathlib import Path

import pooch


def fetch(url: str, sha256: str, name: str) -> Path:
    """A gzipped file is stored and checked unpacked, because mirrors pack the same data differently."""
    downloader = _download_and_unpack if url.endswith(".gz") else None
    return Path(pooch.retrieve(url, f"sha256:{sha256}", name, pooch.os_cache("nesterov"), downloader=downloader))


def _download_and_unpack(url: str, file: str, cache: pooch.Pooch | None) -> None:
    pooch.HTTPDownloader()(url, file, cache)
    Path(file).write_bytes(gzip.decompress(Path(file).read_bytes()))
