"""What is generated is current, and the reference names every reason."""

import ast
import re
from pathlib import Path

from scripts import generate, reference
from trainshape.v1.errors_pb2 import Errors

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "service/trainshape"
NOT_REASONS = re.compile(
    "CUDA_|TRAINSHAPE_|GRPC_|PROMETHEUS_|SQLITE_|.*_TRAINER|FORWARD_ONLY|BEST_FIT|ZIGZAG_"
    "|FEWEST_|SMALLEST_|HIGHEST_|INVALID_ARGUMENT|NOT_FOUND|FAILED_PRE|PERMISSION_|RESOURCE_|DEADLINE_"
)


def contents(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*_pb2*")}


def test_the_generated_code_is_current(tmp_path):
    generate.generate(tmp_path, [])
    assert contents(tmp_path / "trainshape/v1") == contents(PACKAGE / "v1"), "run `make generate`"


def test_the_lower_bounds_admit_no_runtime_older_than_the_generator():
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    code = "".join(contents(PACKAGE / "v1").values())
    assert f'"protobuf>={re.search("Protobuf Python Version: (.*)", code)[1]}"' in project
    assert '"grpcio>={}"'.format(re.search("GENERATED_VERSION = '(.*)'", code)[1]) in project


def test_the_reference_is_current():
    for name, text in reference.pages().items():
        written = (ROOT / "docs/reference" / name).read_text(encoding="utf-8")
        assert written == text, "run `make generate`"


def test_every_reason_in_the_source_is_documented_and_no_other():
    sources = [path for path in PACKAGE.rglob("*.py") if "_pb2" not in path.name]
    words = {
        node.value
        for path in sources
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    documented = set(Errors.Reason.keys()) - {"REASON_UNSPECIFIED"}
    reasons = {word for word in words if re.fullmatch("[A-Z]+(_[A-Z]+)+", word)}
    assert {word for word in reasons - documented if not NOT_REASONS.match(word)} == set()
    assert documented <= words
