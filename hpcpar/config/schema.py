"""The base of every section of a file, and pydantic's findings put into the user's words."""

from __future__ import annotations

import typing
from typing import Any, TypeVar

import pydantic
from pydantic_core import ErrorDetails

from hpcpar.config.errors import InputError, Problem, suggest
from hpcpar.config.reader import Document, Plain, dump

SectionT = TypeVar("SectionT", bound="Section")

_EXPECTED = {
    "bool": "true or false",
    "dict": "a section of `key: value` lines",
    "finite": "a finite number",
    "float": "a number",
    "int": "a whole number",
    "list": "a list, as in [a, b]",
    "model": "a section of `key: value` lines",
    "string": "text",
}


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_blanks(cls, data: Any) -> Any:
        """`null` asks for the default. So does a blank, except that a blank section is present: `dbs:` turns DBS on."""
        if not isinstance(data, dict):
            return data
        filled: dict[str, Any] = {}
        for key, value in data.items():
            blank = isinstance(value, Plain) and not value
            if blank and _section_at(cls, key):
                filled[key] = {}
            elif key not in cls.model_fields or not (blank or value is None):
                filled[key] = value
        return filled

    def to_yaml(self) -> str:
        return dump(self.model_dump(exclude_none=True))


def validate(schema: type[SectionT], document: Document) -> SectionT:
    with document.locating():
        try:
            return schema.model_validate(document.data)
        except pydantic.ValidationError as error:
            details = error.errors()
        # A misspelt key is also a missing one; saying so twice would bury the suggestion.
        meant = {(*d["loc"][:-1], _advice(schema, d)) for d in details if d["type"] == "extra_forbidden"}
        raise InputError.of(
            Problem(_explain(schema, detail), ".".join(str(part) for part in detail["loc"] if part != "[key]"))
            for detail in details
            if detail["type"] != "missing" or (*detail["loc"][:-1], f"Did you mean {detail['loc'][-1]}?") not in meant
        )


def validate_part(schema: type[SectionT], data: dict[str, Any], key: str) -> SectionT:
    """Validate free-form arguments, at `key`, once it is known whose they are."""
    try:
        return validate(schema, Document("", data))
    except InputError as error:
        raise InputError.of(Problem(problem.message, f"{key}.{problem.key}") for problem in error.problems) from None


def _section_at(schema: type[Section], key: str) -> type[Section] | None:
    annotation = schema.model_fields[key].annotation if key in schema.model_fields else None
    for option in (annotation, *typing.get_args(annotation)):
        if isinstance(option, type) and not typing.get_origin(option) and issubclass(option, Section):
            return option
    return None


def _advice(schema: type[Section], detail: ErrorDetails) -> str:
    *parents, unknown = map(str, detail["loc"])
    for parent in parents:
        schema = _section_at(schema, parent) or schema
    advice = suggest(unknown, schema.model_fields)
    if "args" in schema.model_fields and advice.startswith("Choose"):
        advice += " Arguments of its own go under args."
    return advice


def _explain(schema: type[Section], detail: ErrorDetails) -> str:
    kind, given = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        return f"Unknown key. {_advice(schema, detail)}"
    if kind == "missing":
        return "This key is required. Add it."
    if kind == "value_error":
        return str(detail["ctx"]["error"])
    shown = "a section" if isinstance(given, dict) else "a list" if isinstance(given, list) else repr(given)
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        return f"Expected {expected}, but got {shown}."
    return f"{detail['msg'].replace('Input should be', 'Must be')}, but got {shown}."
