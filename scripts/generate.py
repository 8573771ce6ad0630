"""Generate `service/trainshape/v1` from `proto/`."""

import os
import subprocess
import sysconfig
from pathlib import Path

from scripts import python_api
from scripts.protos import ROOT, read_protos

LOWEST_PYTHON = ROOT / ".venv/lowest/bin/python"
"""Has the old compiler: generated code refuses a runtime that is older than its compiler."""


def generate(out: Path, root: Path = ROOT, python: str | Path = LOWEST_PYTHON) -> None:
    """Compile `root/proto` into `out/trainshape/v1`, with the compiler that `python` has."""
    protos = read_protos(root)

    def protoc(names: list[str], *outputs: str) -> None:
        plugins = sysconfig.get_path("scripts")
        subprocess.run(
            [python, "-m", "grpc_tools.protoc", "-Iproto", *outputs]
            + [f"trainshape/v1/{name}.proto" for name in names],
            cwd=root,
            env=os.environ | {"PATH": plugins + os.pathsep + os.environ["PATH"]},
            check=True,
        )

    protoc(sorted(protos), f"--python_out={out}", f"--mypy_out=quiet:{out}")
    protoc([name for name in protos if protos[name].file.service], f"--grpc_python_out={out}")
    for name, text in python_api.modules(protos).items():
        (out / "trainshape/v1" / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    generate(ROOT / "service")
