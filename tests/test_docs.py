"""The manual's links hold, its examples are valid, and it describes every key."""

import re
import typing

import pytest
import yaml

from hpcpar.config.experiment import Experiment
from hpcpar.config.schema import Section
from hpcpar.config.site import Site, read_site
from hpcpar.launch.job import Job
from hpcpar.results.tables import TABLES

from support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LEAST = {"name": "a", "model": "lenet", "data": "synthetic", "train": {"epochs": 1, "batch_size": 16}}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_hold_and_yaml_is_valid(page, tmp_path):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([\w/.]+\.md)#?([\w-]*)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        path = tmp_path / "example.yaml"
        if page.name == "sites.md":
            path.write_text(block)
            assert read_site(path).name
        else:
            path.write_text(yaml.safe_dump({**LEAST, **yaml.safe_load(block)}))
            assert Job.read(path, "local").placement.ranks >= 1


def _keys(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        inner = [kind for kind in kinds if type(kind) is type(Section) and issubclass(kind, Section)]
        yield from _keys(inner[0], f"{prefix}{name}.") if inner and prefix != "data." else [prefix + name]


def test_every_key_and_column_is_described():
    columns = [column for table in TABLES.values() for column in table]
    for page, names in (
        ("experiments data replicas restarts", _keys(Experiment)),
        ("sites", _keys(Site)),
        ("results", columns),
    ):
        text = "".join((ROOT / f"docs/{name}.md").read_text() for name in page.split())
        assert [name for name in names if f"`{name}`" not in text] == []
