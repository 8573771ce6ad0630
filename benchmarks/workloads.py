"""Catalogs and requests for the server's benchmarks. All are seeded."""

import itertools
import random
from collections.abc import Iterator

from trainshape.v1.resources_pb2 import Catalog
from trainshape.v1.selection_pb2 import SelectShapeRequest

SHAPES_PER_MODEL = 20
TYPES = ["NVIDIA_H100_80GB", "NVIDIA_H200_141GB"]
_MODES = ["POLICY_TRAINER", "LORA_TRAINER"]
_LENGTHS = [4096, 8192, 16384, 32768, 131072]


def catalog(shapes: int, image: str = "1.0") -> Catalog:
    """Each model has a shape for 2 modes, 2 accelerators and 5 context lengths."""
    result = Catalog()
    for model in range(shapes // SHAPES_PER_MODEL):
        name = f"bench/model-{model}"
        result.models.add(base_model=name, model_type="llama", parameter_count=10**9 + model)
        kinds = itertools.product(_MODES, TYPES, enumerate(_LENGTHS))
        for number, (mode, accelerator, (step, length)) in enumerate(kinds):
            result.shapes.add(
                name=f"accounts/bench/trainingShapes/model-{model}-shape-{number}",
                public=True,
                snapshot={
                    "base_model": name,
                    "trainer_mode": mode,
                    "accelerator_type": accelerator,
                    "node_count": 2**step,
                    "accelerator_count": 8,
                    "max_supported_context_length": length,
                    "base_model_weight_precision": "BF16",
                    "trainer_image_tag": image,
                    "trainer_sharding_scheme": {"tensor_parallelism": 2},
                    "labels": {"framework": "megatron", "global_batch_size": "128"},
                },
                evidence={"kind": "RUN", "uri": f"https://example.com/runs/{model}/{number}"},
            )
    return result


def drawn(shapes: int, seed: int = 0, accelerator: str = "") -> Iterator[bytes]:
    """Requests for the models of `catalog(shapes)`. They hit, unless `accelerator` says no."""
    rng = random.Random(seed)
    while True:
        longest = rng.choice(_LENGTHS)
        yield SelectShapeRequest(
            base_model=f"bench/model-{rng.randrange(shapes // SHAPES_PER_MODEL)}",
            accelerator_type=accelerator or rng.choice(TYPES),
            lora_rank=rng.choice([0, rng.randint(1, 256)]),
            max_seq_len=rng.randint(longest // 2 + 1, longest),
        ).SerializeToString()


def all_different(shapes: int, seed: int = 0) -> Iterator[bytes]:
    seen = set()
    for request in drawn(shapes, seed):
        if request not in seen:
            seen.add(request)
            yield request


def repeated(shapes: int, accelerator: str = "") -> Iterator[bytes]:
    return itertools.cycle(list(itertools.islice(drawn(shapes, 0, accelerator), 200)))


def unknown_model() -> Iterator[bytes]:
    return itertools.repeat(SelectShapeRequest(base_model="bench/unknown").SerializeToString())
