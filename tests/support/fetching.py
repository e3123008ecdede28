"""A job that prepares a cache, in a process that needs no torch."""

import hashlib

from hpcpar.config import datasets
from hpcpar.config.data import Data
from hpcpar.launch.downloads import fetch_missing

_BARRIERS = []


def join(barrier):
    _BARRIERS.append(barrier)


def fetch(root, public):
    """What the job said, and the checksums of the files that it then found."""
    datasets.PUBLIC["mnist"], said = public, []
    _BARRIERS[0].wait()
    fetch_missing(Data(name="mnist", root=root), said.append)
    return said, {name: hashlib.md5(public.find(root, name).read_bytes()).hexdigest() for name in public.files}
