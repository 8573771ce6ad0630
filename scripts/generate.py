"""Generate `service/trainshape/v1` from `proto/`: all files, or only those named."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate(out: Path, names: list[str]) -> None:
    protos = names or sorted(path.name for path in (ROOT / "proto/trainshape/v1").glob("*.proto"))
    with_services = [
        name
        for name in protos
        if "\nservice " in (ROOT / "proto/trainshape/v1" / name).read_text(encoding="utf-8")
    ]
    _protoc(protos, f"--python_out={out}", f"--mypy_out=quiet:{out}")
    if with_services:
        _protoc(with_services, f"--grpc_python_out={out}")


def _protoc(protos: list[str], *outputs: str) -> None:
    plugins = sysconfig.get_path("scripts")
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs]
        + [f"trainshape/v1/{name}" for name in protos],
        cwd=ROOT,
        env=os.environ | {"PATH": plugins + os.pathsep + os.environ["PATH"]},
        check=True,
    )


if __name__ == "__main__":
    generate(ROOT / "service", sys.argv[1:])
