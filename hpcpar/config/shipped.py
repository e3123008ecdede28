"""The folders that ship with hpcpar: `jobs`, `schemas`, `site-configs` and `templates`."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def shipped(folder: str) -> Path:
    """A wheel holds the folder inside the package; a checkout holds it beside the package."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder
