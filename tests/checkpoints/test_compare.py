"""`trainshape compare`, on checkpoints."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.checkpoints.support import save


@pytest.fixture
def compare(cli):
    def run(a, b, *options):
        ran = cli("compare", save("a.safetensors", a), save("b.safetensors", b), "--json", *options)
        differences = json.loads(ran.stdout, parse_constant=pytest.fail)["differences"]
        assert ran.status == bool(differences)
        return differences

    return run


def test_worst_first(cli):
    same = {"same": [1.0], "shape": [1.0], "large": [100.0, 0], "small": [1.0, 0]}
    save("a/model.safetensors", same | {"a": [1]})
    changed = {"shape": [[1.0]], "large": [100.0, 3], "small": [1.0, 0.75], "b": [1]}
    save("b/model.safetensors", same | changed)
    ran = cli("compare", "a", "b")
    assert ran.status == 1
    assert ran.stdout.splitlines() == [
        "TENSOR  RELATIVE  MAX ABS   DIFFERENCE",
        "shape                       shape (1,) in A, and (1, 1) in B",
        "small   6.00e-01  7.50e-01  1 of 2 entries, first at [1]: 0.0 and 0.75",
        "large   3.00e-02  3.00e+00  1 of 2 entries, first at [1]: 0.0 and 3.0",
        "a                           only in A",
        "b                           only in B",
        "6 tensors compared, 5 differing",
    ]
    assert cli("compare", "a", "b", "--match", "sa*") == (0, "1 tensor compared, 0 differing\n", "")
    assert "No tensor matches" in cli("compare", "a", "b", "--match", "x").stderr


def test_different_layouts(cli):
    full = np.arange(24.0).reshape(4, 6)
    for name, dims, shards in (
        ("a", "r[tp] c", np.split(full, 2)),
        ("b", "r c[tp]", np.hsplit(full, 3)),
    ):
        Path(f"{name}.yaml").write_text(f"tensors: [{{match: {name}, dims: '{dims}', rename: w}}]")
        for rank, shard in enumerate(shards):
            save(f"{name}/rank{rank}.safetensors", {name: shard})
    command = ["compare", "a", "b", "--layout-a", "a.yaml", "--mesh-a", "tp=2"]
    command += ["--layout-b", "b.yaml", "--mesh-b", "tp=3"]
    assert cli(*command).status == 0
    save("b/rank2.safetensors", {"b": full[:, 4:] + np.eye(4, 2)})
    assert "2 of 24 entries, first at [0, 4]: 4.0 and 5.0" in cli(*command).stdout


def test_tolerances(compare):
    a, b = {"w": [100.0, 0.001]}, {"w": [101.0, 0]}
    assert compare(a, b)[0]["differing"] == 2
    assert compare(a, b, "--rtol", 0.01)[0]["differing"] == 1
    assert compare(a, b, "--atol", 0.01)[0]["differing"] == 1
    assert compare(a, b, "--rtol", 0.01, "--atol", 0.001) == []


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0], None),
        (np.array([1.5], ml_dtypes.bfloat16), np.array([1.5], np.float32), None),
        (np.empty((0, 2)), np.empty((0, 2), np.float32), None),
        ([np.nan], [1.0], "Infinity"),
        ([1.0], [np.inf], "Infinity"),
        ([np.inf], [-np.inf], "Infinity"),
        ([2**62], [2**62 + 1], 2.0**-62),
        ([1e300], [2e300], 0.5),
        ([1e-300], [2e-300], 0.5),
        (True, False, 1),
        (np.array([1j], np.complex64), np.array([-1j], np.complex64), 2),
    ],
)
def test_extreme_values(compare, a, b, error):
    found = [each["relative_error"] for each in compare({"w": a}, {"w": b})]
    assert found == ([] if error is None else [error])
    if error == "Infinity":
        assert compare({"w": a}, {"w": b}, "--rtol", 10, "--atol", 10)


def test_a_difference_far_into_a_tensor(compare):
    changed = np.ones((300, 1000), np.float32)
    changed[299, 5] = 3
    (found,) = compare({"w": np.ones_like(changed)}, {"w": changed})
    assert "first at [299, 5]" in found["detail"]
    assert found["relative_error"] == pytest.approx(2 / np.linalg.norm(changed))


def test_copies_that_differ_are_listed_with_the_rest(cli):
    for rank in range(2):
        save(f"a/rank{rank}.safetensors", {"bad": [rank], "w": [1]})
    ran = cli("compare", "a", save("b.safetensors", {"bad": [0], "w": [2]}), "--json")
    found = [(each["name"], each["kind"]) for each in json.loads(ran.stdout)["differences"]]
    assert found == [("bad", "unreadable"), ("w", "values")]
