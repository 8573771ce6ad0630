"""Reading and writing catalog files, beside PyYAML's own composer and dumper."""

import json
import tempfile
from pathlib import Path

import yaml
from google.protobuf import json_format

from benchmarks import workloads
from benchmarks.report import Section, Target, cpu_seconds, peak_bytes
from trainshape.manifest import dump, load

_SHAPES = 10_000


def run() -> Section:
    catalog = workloads.catalog(_SHAPES)
    texts = {"YAML": dump(catalog), "JSON": json_format.MessageToJson(catalog)}
    rows, targets = [], []
    with tempfile.TemporaryDirectory() as folder:
        for kind, text in texts.items():
            path = Path(folder, f"catalog.{kind.lower()}")
            path.write_text(text, encoding="utf-8")
            pair = (lambda path=path: load(path), lambda t=text: yaml.compose(t, yaml.CBaseLoader))
            seconds = [cpu_seconds(work, 3) for work in pair]
            ours, theirs = (peak_bytes(work) / 1e6 for work in pair)
            rows.append((f"read {kind}", *(f"{each:.1f} s" for each in seconds)))
            rows.append((f"read {kind}, memory", f"{ours:,.0f} MB", f"{theirs:,.0f} MB"))
            targets.append(Target(f"read {kind}: memory ÷ PyYAML's", ours / theirs, at_most=0.5))
    data = json.loads(texts["JSON"])
    writers = (lambda: dump(catalog), lambda: yaml.dump(data, Dumper=yaml.CSafeDumper))
    ours, theirs = (cpu_seconds(work, 3) for work in writers)
    rows.append(("write YAML", f"{ours:.1f} s", f"{theirs:.1f} s"))
    targets.append(Target("write YAML: time ÷ PyYAML's", ours / theirs, at_most=1))
    return Section(
        "Catalog files",
        f"""
A catalog of {_SHAPES:,} shapes. Reading is all of `manifest.load`, beside
`yaml.compose` alone: the library call that gives nodes with line numbers, for JSON too. Writing is
`manifest.dump`, beside `yaml.dump` of ready-made data. PyYAML uses libyaml in both. A time is the
least CPU time of three runs. Memory is the peak that `tracemalloc` sees, which leaves out the
`Catalog` message itself.
""",
        ("work", "trainshape", "PyYAML"),
        rows,
        targets,
    )
