"""A section that names something built in, or the user's own code."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from pydantic import Field, field_validator, model_validator

from hpcpar.config.errors import suggest
from hpcpar.config.imports import is_import_path
from hpcpar.config.schema import Section
from hpcpar.config.values import Arguments

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


class Component(Section):
    """Something built in, or the user's own `module:factory`, with its arguments."""

    built_in: ClassVar[tuple[str, ...] | None] = ()  # None: only torch can tell which names exist

    name: str
    args: Arguments = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        name = name.strip()
        if is_import_path(name) or cls.built_in == () or "." in name:
            if not re.fullmatch(f"{_DOTTED}:{_DOTTED}", name) or ".py:" in name:
                raise ValueError(f"{name!r} is not an import path. Write module:factory, as in mylab.nets:build.")
            return name
        if cls.built_in and name.lower() not in cls.built_in:
            raise ValueError(f"{name!r} is not built in. {suggest(name, cls.built_in)} Your own is module:factory.")
        return name.lower()
