import json

import jsonschema
import pytest
import yaml

from tests.manifest.helpers import EXAMPLE, ROOT
from trainshape.data import builtin_accelerators
from trainshape.manifest import dump, starter_catalog
from trainshape.manifest.schema import json_schema
from trainshape.wire.resources import write_accelerator

TEXT = EXAMPLE.read_text(encoding="utf-8")


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/catalog.schema.json").read_text(encoding="utf-8"))
    assert published == json_schema(), "run: trainshape schema > docs/catalog.schema.json"


def test_the_example_and_an_export_keep_to_it():
    catalog = starter_catalog()
    catalog.accelerators.extend(map(write_accelerator, builtin_accelerators().by_type.values()))
    for text in (TEXT, dump(catalog)):
        jsonschema.validate(yaml.load(text, yaml.CSafeLoader), json_schema())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("derived_from", "derives_from"),
        ("node_count: 2", "node_count: 0"),
        ("node_count: 2", ""),
        ("FORWARD_ONLY", "FORWARD"),
        ('"1.4.0"', "1.10"),
        ("accounts/acme/", "acme/"),
    ],
)
def test_it_catches_a_mistake(right, wrong):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(TEXT.replace(right, wrong)), json_schema())
