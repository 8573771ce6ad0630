"""Writes a toy checkpoint of two ranks into `toy/`, to try merge, reshard and compare on."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

Path("toy").mkdir(exist_ok=True)
for rank in range(2):
    random = np.random.default_rng(rank)
    tensors = {"embed.weight": random.random((8, 4)), "norm.weight": np.ones(4)}
    for layer in range(4):
        tensors[f"layers.{layer}.qkv.weight"] = random.random((8, 4))
    save_file(tensors, f"toy/rank{rank}.safetensors")
