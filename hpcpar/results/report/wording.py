"""Numbers and settings as a reader wants them."""

from __future__ import annotations

import json
import math
import time
from typing import Any

NOTHING = "\N{EN DASH}"


def number(value: float) -> str:
    if math.isnan(value):
        return NOTHING
    return f"{value:,.0f}" if isinstance(value, int) or 999.95 <= abs(value) < 1e9 else f"{value:#.4g}"


def percent(value: float, digits: int = 0) -> str:
    return NOTHING if math.isnan(value) else f"{value:.{digits}%}"


def measure(key: str, value: float) -> str:
    """Of a column such as `val_loss`."""
    return percent(value, 2) if key.partition("_")[2] == "accuracy" else number(value)


def heading(key: str) -> str:
    split, _, name = key.partition("_")
    return f"{split.capitalize()} {name}"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return NOTHING
    if seconds < 59.95:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(count: float) -> str:
    if not math.isfinite(count):
        return NOTHING
    unit, scale = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{count / scale:,.{int(count < 100 * scale)}f} {unit}"


def moment(seconds: float) -> str:
    return NOTHING if math.isnan(seconds) else time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def setting(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}" if abs(value) < 1e6 else f"{value:.6g}"
    text = NOTHING if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return clipped(text, 120)


def clipped(text: str, most: int) -> str:
    """Both ends stay: a traceback's last line says most."""
    return text if len(text) <= most else f"{text[: most // 2]} \N{HORIZONTAL ELLIPSIS} {text[-most // 2 :]}"
