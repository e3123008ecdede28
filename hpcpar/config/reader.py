"""Reads YAML into plain data, and remembers the line of every key.

Scalars stay text here. YAML's own guesses are wrong too often (`no` is False, `12:00:00` is 43200, `1e-3` is text),
so the schema, which knows what each field is, converts them. Only free-form `args` need a guess: `interpret`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from hpcpar.config.errors import InputError, Problem

MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted after aliases are expanded

_NULLS = {"~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9])*)")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)
_MERGE_TAG = "tag:yaml.org,2002:merge"
_TEXT_TAG = "tag:yaml.org,2002:str"
_PLAIN_TAG = "plain"


class Plain(str):
    """A scalar that was written without quotes."""


def interpret(value: Any) -> Any:
    """Turn unquoted scalars into the numbers and booleans that they look like."""
    if isinstance(value, dict):
        return {interpret(key): interpret(item) for key, item in value.items()}
    if isinstance(value, list):
        return [interpret(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if _INTEGER.fullmatch(value):
        return int(value)
    if _FLOAT.fullmatch(value):
        return float(value)
    if _NOT_FINITE.fullmatch(value):
        return float(value.replace(".", ""))
    return _BOOLEANS.get(value.lower(), str(value) or None)


@dataclass
class Document:
    """The contents of one file with its `--set` overrides, and where each key came from."""

    name: str
    data: dict[str, Any]
    places: dict[str, str] = field(default_factory=dict)

    def override(self, assignment: str) -> None:
        """Apply one `KEY=VALUE`, where the key is dotted and the value is YAML."""
        place = f"--set {assignment}"
        key, equals, text = assignment.partition("=")
        key = key.strip()
        if not equals or not all(key.split(".")):
            raise InputError("Write it as KEY=VALUE, as in train.epochs=5.", place=place)
        self.assign(key, _Parser(place, numbered=False).parse(text), place)

    def assign(self, key: str, new: Any, place: str) -> None:
        *parents, last = key.split(".")
        if parents[:1] == ["sweep"]:  # whose own keys are dotted
            parents, last = parents[:1], key.partition(".")[2]
        section = self.data
        for depth, parent in enumerate(parents, start=1):
            above = ".".join(parents[:depth])
            value = section.get(parent)
            if isinstance(value, list):
                raise InputError("This is a list; set it as a whole.", above, place)
            if not isinstance(value, dict):
                section[parent] = {"name": value} if value else {}  # `model: lenet` is short for its name
                self.places.setdefault(above, place)
            section = section[parent]
        self.places = {known: at for known, at in self.places.items() if not known.startswith(f"{key}.")}
        section[last] = new
        self.places[key] = place

    def place_of(self, key: str) -> str:
        """Where a key was set or, if it was left out, where the nearest section above it begins."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, f"{self.name}:1")

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Give a file and a line to the problems raised inside, which know only their keys."""
        try:
            yield
        except InputError as error:
            raise InputError.of(self._located(problem) for problem in error.problems) from None

    def _located(self, problem: Problem) -> Problem:
        return problem if problem.place or not problem.key else replace(problem, place=self.place_of(problem.key))


def read_document(path: Path, overrides: Iterable[str] = ()) -> Document:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read this file: {error.strerror}.", place=str(path)) from None
    parser = _Parser(str(path), numbered=True)
    data = parser.parse(content)
    if not data:
        raise InputError("The file is empty.", place=str(path))
    if not isinstance(data, dict):
        raise InputError("Expected lines of the form `key: value`.", place=f"{path}:1")
    document = Document(str(path), {k: v for k, v in data.items() if not k.startswith("x-")}, parser.places)
    for assignment in overrides:
        document.override(assignment)
    return document


def dump(data: dict[str, Any]) -> str:
    """YAML that this reader, and any other, reads back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        ambiguous = not text.isprintable() or interpret(Plain(text)) != text
        return self.represent_scalar(_TEXT_TAG, text, style='"' if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Composer(yaml.SafeLoader):
    """Tags unquoted scalars as just that, where PyYAML would guess their types."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":
            return _PLAIN_TAG
        return super().resolve(kind, value, implicit)


class _Parser:
    """Walks YAML's node tree. No constructor ever runs, so a file cannot run code."""

    def __init__(self, name: str, numbered: bool) -> None:
        self.places: dict[str, str] = {}
        self._name = name
        self._numbered = numbered
        self._values = 0

    def parse(self, content: str | bytes) -> Any:
        try:
            root = yaml.compose(content, Loader=_Composer)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except (yaml.YAMLError, RecursionError):
            raise InputError("This is not YAML text. Save it as UTF-8.", place=self._name) from None
        return None if root is None else self._value(root, "", 0)

    def _place(self, mark: Any) -> str:
        return f"{self._name}:{mark.line + 1}" if self._numbered and mark else self._name

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        place = self._place(error.problem_mark)
        if "'\\t'" in (error.problem or ""):
            return InputError("This line is indented with a tab. Use spaces.", place=place)
        cause = ", ".join(filter(None, [error.context, error.problem]))
        return InputError(f"Not valid YAML: {cause}. Check the indentation, brackets and quotes.", place=place)

    def _value(self, node: yaml.Node, key: str, depth: int) -> Any:
        self._values += 1
        place = self._place(node.start_mark)
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise InputError(f"A file may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep.", place=place)
        if node.tag == _PLAIN_TAG:
            return None if node.value in _NULLS else Plain(node.value)
        if node.tag not in (_TEXT_TAG, "tag:yaml.org,2002:seq", "tag:yaml.org,2002:map"):
            raise InputError(f"The tag {node.tag} is not supported. Write the plain value.", key, place)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, f"{key}.{index}", depth + 1) for index, item in enumerate(node.value)]
        return str(node.value)

    def _mapping(self, node: yaml.MappingNode, key: str, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for merged in (value for name, value in node.value if name.tag == _MERGE_TAG):
            for source in reversed(merged.value if isinstance(merged, yaml.SequenceNode) else [merged]):
                if not isinstance(source, yaml.MappingNode):
                    raise InputError("`<<` merges only sections.", key, self._place(source.start_mark))
                result.update(self._value(source, key, depth + 1))
        lines: dict[str, int] = {}
        for name, value in node.value:
            if name.tag == _MERGE_TAG:
                continue
            place, line = self._place(name.start_mark), name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise InputError("A key must be a single word.", key, place)
            path = f"{key}.{name.value}" if key else name.value
            if name.value in lines:
                raise InputError(f"Set twice, on lines {lines[name.value]} and {line}. Keep one.", path, place)
            lines[name.value] = line
            self.places[path] = place
            result[Plain(name.value) if name.tag == _PLAIN_TAG else name.value] = self._value(value, path, depth + 1)
        return result
