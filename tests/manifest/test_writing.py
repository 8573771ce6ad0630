import pytest
import yaml
from google.protobuf import json_format
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.manifest.helpers import SAMPLES
from trainshape.manifest import dump, load, starter_catalog
from trainshape.v1 import resources_pb2 as pb

TRAPS = ["", "<<", "~", "null", "No", "1.10", "a: b", "a #b", "a:", " a", "a ", "- a", "*a", "---"]
texts = st.one_of(
    st.sampled_from(TRAPS),
    st.text("aZ0:# -/\"'\\\n\t\x85\u2028\ufeff\0\x1b\x7f😀", max_size=6),
    st.text(st.characters(codec="utf-8"), max_size=20),
)
counts = st.integers(-(2**31) + 1, 2**31 - 1)
snapshots = st.builds(
    pb.Snapshot,
    base_model=texts,
    trainer_mode=st.sampled_from(pb.TrainerMode.values()),
    parameter_count=st.integers(0, 2**63 - 1),
    trainer_image_tag=texts,
    trainer_sharding_scheme=st.none()
    | st.builds(pb.ShardingScheme, tensor_parallelism=counts, sequence_parallelism=st.booleans()),
    labels=st.dictionaries(texts, texts, max_size=3),
)
evidence = st.builds(
    pb.Evidence, uri=texts, tokens_per_second_per_accelerator=st.floats(0, allow_infinity=False)
)
shapes = st.builds(
    pb.CatalogShape,
    name=texts,
    public=st.none() | st.booleans(),
    snapshot=st.none() | snapshots,
    evidence=st.none() | evidence,
)
catalogs = st.builds(
    pb.Catalog,
    accelerators=st.lists(st.builds(pb.Accelerator, aliases=st.lists(texts)), max_size=2),
    models=st.lists(st.builds(pb.Model, base_model=texts, derived_from=texts), max_size=2),
    shapes=st.lists(shapes, max_size=2),
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(catalogs)
@example(pb.Catalog())
@example(pb.Catalog(shapes=[{"snapshot": {"labels": {"😀" * 1024: "\0" * 1024, "k" * 1024: ""}}}]))
def test_any_catalog_loads_back_from_yaml_and_from_json(write, catalog):
    text = dump(catalog)
    assert load([write("c.yaml", text)]).catalog == catalog
    assert json_format.ParseDict(yaml.safe_load(text), pb.Catalog()) == catalog
    for ascii_only in (True, False):
        as_json = json_format.MessageToJson(
            catalog, always_print_fields_with_no_presence=True, ensure_ascii=ascii_only
        )
        assert load([write("c.json", as_json)]).catalog == catalog


def test_the_starter_catalog_loads_back(write):
    assert load([write("c.yaml", dump(starter_catalog()))]).catalog == starter_catalog()


def test_the_layout_is_fixed():
    path = SAMPLES / "fireworks.expected.yaml"
    assert dump(load([path]).catalog) == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("keys", ["dcba", "badc"])
def test_labels_are_sorted(keys):
    text = dump(pb.Catalog(shapes=[{"snapshot": {"labels": dict.fromkeys(keys, "x")}}]))
    assert text.split()[-8::2] == ["a:", "b:", "c:", "d:"]
