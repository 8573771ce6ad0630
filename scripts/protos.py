"""The protos as descriptors, with the comment above each of their parts."""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2 as pb

ROOT = Path(__file__).resolve().parent.parent


class Proto:
    def __init__(self, file: pb.FileDescriptorProto) -> None:
        self.file = file
        self._comments = {
            tuple(place.path): " ".join(place.leading_comments.split())
            for place in file.source_code_info.location
        }

    def parts(self, owner, path: tuple[int, ...], field: str):
        """The items of one of `owner`'s lists, each with its path and its comment."""
        number = owner.DESCRIPTOR.fields_by_name[field].number
        for index, part in enumerate(getattr(owner, field)):
            yield part, (*path, number, index), self._comments.get((*path, number, index), "")


def read_protos(root: Path = ROOT) -> dict[str, Proto]:
    """By the files' names, without `.proto`."""
    sources = sorted((root / "proto").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "descriptors")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root / 'proto'}"]
        subprocess.run([*protoc, "--include_source_info", f"-o{out}", *sources], check=True)
        files = pb.FileDescriptorSet.FromString(out.read_bytes()).file
    return {Path(file.name).stem: Proto(file) for file in files}


def map_entry(field: pb.FieldDescriptorProto, message: pb.DescriptorProto):
    """The key and the value of a map field; None for any other field."""
    for nested in message.nested_type:
        if nested.options.map_entry and field.type_name.endswith(f".{nested.name}"):
            return nested.field
    return None
