"""Files of `torch.save`: none runs code, and SGLang's dumps are read as they are."""

import itertools
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.support import bits, bits_in

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs torch")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "call", [Calls(os.mkdir, "ran"), Calls(exec, "open('ran', 'w')"), Calls(open, "ran", "w")]
)
def test_no_file_runs_code(torch, refused, call, is_zip):
    torch.save({"w": torch.ones(1), "x": call}, "w.pt", _use_new_zipfile_serialization=is_zip)
    problem = refused("merge", "w.pt", "-o", "out")
    assert ("no file may run code" if is_zip else "safe to load") in problem
    assert "weights_only" not in problem


def test_what_is_allowed_is_not_the_real_thing(torch, cli):
    state = {
        "w": torch.ones(1),
        "saves": Calls(np.save, "ran", [1]),
        "touches": Calls(getattr, Path("ran"), "touch"),
    }
    torch.save(state, "w.pt")
    allowed = set(torch.serialization.get_safe_globals())
    assert "'saves', 'touches'" in cli("merge", "w.pt", "-o", "out").stderr
    assert sorted(map(str, Path().iterdir())) == ["out", "w.pt"]
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_damaged_and_strange_files(torch, refused):
    torch.save({"w": torch.ones(99)}, "w.pt")
    whole = Path("w.pt").read_bytes()
    for content in (b"", whole[:-30], b"not a pickle", pickle.dumps({"w": 1})):
        Path("w.pt").write_bytes(content)
        assert "w.pt: not a complete file" in refused("merge", "w.pt", "-o", "out")
    with zipfile.ZipFile("w.pt", "w") as archive:
        archive.writestr("readme", "")
    assert "w.pt: not a complete file" in refused("merge", "w.pt", "-o", "out")
    circle = {}
    circle["self"] = circle
    strange = {
        "not a state dict": torch.ones(1),
        "nested over": circle,
        "named 'a.b'": {"a": {"b": torch.ones(1)}, "a.b": torch.ones(1)},
        "not a dense array": {"w": torch.ones(1).to_sparse()},
        "can't hold 'w'": {"w": torch.ones(1, dtype=torch.complex128)},
    }
    for problem, state in strange.items():
        torch.save(state, "w.pt")
        assert problem in refused("merge", "w.pt", "-o", "out")


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_tied_weights_and_parameters(torch, cli, is_zip):
    base = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    state = {"a": base, "tied": base, "turned": base.T, "column": base[:, 1]}
    torch.save({"model": state, "epoch": 3}, "w.pt", _use_new_zipfile_serialization=is_zip)
    assert cli("merge", "w.pt", "-o", "out").status == 0
    assert bits_in("out") == bits({name: each.detach().numpy() for name, each in state.items()})


@pytest.mark.parametrize("release", ["2.6", "2.9", "2.10"])
def test_dtensors_of_older_releases(torch, cli, refused, release):
    files = sorted(Path(__file__).with_name("older_torch").glob(f"{release}/*.pt"))
    assert cli("merge", *files[::-1], "-o", "out").status == 0
    assert bits_in("out") == bits({"weight": np.arange(8, dtype=np.float32)[:, None]})
    problem = refused("merge", *files[:2], "-o", "half")
    assert ("one of 4 files" if release == "2.10" else "rank 2 is missing") in problem


def test_torch_must_be_there_and_recent(torch, refused, monkeypatch):
    torch.save({"w": torch.ones(1)}, "w.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    assert "needs torch 2.10 or later" in refused("merge", "w.pt", "-o", "out")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert 'the "torch" extra' in refused("merge", "w.pt", "-o", "out")


@pytest.fixture
def dump(torch):
    """Saves a value as `sglang.srt.debug_utils.dumper` does, for each rank of a mesh."""
    indexes = itertools.count(1)

    def save(folder, name, values, dims=None, tags=(), framework="sglang", **sizes):
        Path(folder).mkdir(exist_ok=True)
        places = itertools.product(*map(range, reversed(sizes.values())))
        for rank, (value, place) in enumerate(zip(values, places, strict=True)):
            named = {"step": 0, "rank": rank, "dump_index": next(indexes), "name": name}
            named |= {"recompute_status": "disabled", **dict(tags)}
            info = {"vpp_rank": None, "vpp_size": None, "tp_src_rank": 0}
            for (axis, size), position in zip(sizes.items(), reversed(place), strict=True):
                info |= {f"{axis}_rank": position, f"{axis}_size": size}
            meta = named | {"world_rank": rank, "world_size": len(values), "dims": dims}
            meta |= {"megatron_parallel_info": {"megatron_error": True}}
            meta |= {f"{framework}_parallel_info": info}
            stem = "___".join(f"{key}={each}" for key, each in named.items())
            torch.save({"value": value, "meta": meta}, f"{folder}/{stem}.pt")

    return save


@pytest.fixture
def differences(cli):
    def run(*options):
        ran = cli("compare", "a", "b", "--json", *options)
        assert ran.stdout, ran.stderr
        return {each["name"]: each["detail"] for each in json.loads(ran.stdout)["differences"]}

    return run


def test_dumps_under_different_layouts(torch, dump, differences, cli):
    x = torch.arange(96.0).reshape(8, 12)
    for layer in (0, 1):
        dump("a", "x", [x + layer], "t h[tp]", {"layer_id": layer})
        shards = (x + layer * 2).chunk(12, 1)
        dump("b", "x", shards, "t h[tp]", {"layer_id": layer}, tp=12)
    dump("a", "sum", [x], "t h[tp:partial]")
    dump("b", "sum", [x - 1, x * 0 + 1], "t h[tp:partial]", tp=2)
    dump("a", "copy", [x / 99], "t h")
    dump("b", "copy", [x / 99, x / 99 + 1e-7], "t h # tp:replicated", tp=2)
    dump("a", "idle", [x], "t h")
    dump("b", "idle", [x[:0], x], "t h # dp:=attn_dp", attn_dp=2)
    dump("a", "turned", [x.reshape(8, 1, 3, 4)], "s 1 n d")
    dump("b", "turned", x.T.chunk(3), "(n*d)[tp] t", tp=3)
    for folder in "ab":
        dump(folder, "length", [7])
        dump(folder, "rids", [["request"]])
    dump("b", "length", [8], tags={"recompute_status": "recompute"})
    assert differences() == {
        "x layer_id=1 step=0": "96 of 96 entries, first at [0, 0]: 1.0 and 2.0"
    }
    ran = cli("compare", "a", "b", "--atol", 1)
    assert ran[:2] == (0, "7 tensors compared, 0 differing\n")
    assert "'rids step=0'" in ran.stderr


def test_a_value_dumped_twice_in_a_step(torch, dump, differences):
    for value in (1, 2):
        dump("a", "x", [torch.tensor([value, value])], "h")
        dump("b", "x", [torch.tensor([value]), torch.tensor([1])], "h[tp]", tp=2)
    assert list(differences("--match", "x")) == ["x step=0 #2"]


def test_packed_sequences_of_megatron(torch, dump, differences):
    dump("a", "x", [torch.arange(12)], "t")
    shards = [torch.tensor([0, 1, 6, 7, 8, 11]), torch.tensor([2, 3, 4, 5, 9, 10])]
    dump("b", "x", shards, "t[cp:zigzag]", framework="megatron", cp=2)
    assert "needs the cu_seqlens_q" in differences()["x step=0"]
    dump("b", "cu_seqlens_q", [torch.tensor([0, 8, 12])] * 2, framework="megatron", cp=2)
    assert differences() == {"cu_seqlens_q step=0": "only in B"}


def test_dumps_that_lack_a_rank_or_their_dims(torch, dump, differences):
    x = torch.arange(4.0)
    dump("a", "x", [x])
    dump("b", "y", x.chunk(2), tp=2)
    dump("a", "y", [x])
    Path("b.yaml").write_text("tensors: [{match: y, dims: 'h[tp]', rename: x}]")
    assert "No rule of a layout file" in differences()["y step=0"]
    assert differences("--layout-b", "b.yaml") == {"y step=0": "only in A"}
    next(Path("b").glob("*rank=1*")).unlink()
    assert "No rank has tp=1" in differences("--layout-b", "b.yaml")["x step=0"]
