"""Fetches public datasets on the login node, since compute nodes are often offline."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

from hpcpar.config import datasets
from hpcpar.config.data import Data
from hpcpar.config.errors import InputError
from hpcpar.results.atomic import replacing


def fetch_missing(data: Data, say: Callable[[str], None]) -> None:
    public = datasets.PUBLIC.get(data.name or "")
    if public is None or data.root is None:
        return
    for name, checksum in public.files.items():
        if public.find(data.root, name) is None:
            url, target = public.url + name, data.root / public.folders[0] / name
            say(f"Downloading {url}")
            _download(url, target, checksum)


def _download(url: str, target: Path, checksum: str) -> None:
    import http.client
    import urllib.request

    digest = hashlib.md5(usedforsecurity=False)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(target) as partial,
            partial.open("wb") as file,
            urllib.request.urlopen(url, timeout=30) as source,
        ):
            while chunk := source.read(1 << 20):
                digest.update(chunk)
                file.write(chunk)
            if digest.hexdigest() != checksum:
                raise OSError("the file arrived damaged")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Cannot download {url}: {error}. Put the file at {target}, or name the folder that holds it.", "data.root"
        ) from None
