"""The Megatron-Core part of `torch_worker.py`: a job at tp=4 that moves to tp=2,pp=2."""

import argparse
import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from safetensors.torch import load_file

from tests.checkpoints.support import GPT_HEAD_SIZE, GPT_HEADS, GPT_VOCABULARY, write_gpt_layout
from trainshape.cli import app

HIDDEN = GPT_HEADS * GPT_HEAD_SIZE
TOKENS = torch.tensor([[3, 100, 41, 7, 7, 58]])


def build(tp, pp, kv_heads):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=HIDDEN,
        ffn_hidden_size=48,
        num_attention_heads=GPT_HEADS,
        num_query_groups=kv_heads,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.float32,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        init_method_std=0.3,
        use_cpu_initialization=True,
    )
    torch.manual_seed(0)
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=-(-GPT_VOCABULARY // (128 * tp)) * 128 * tp,
        max_sequence_length=TOKENS.shape[1],
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        position_embedding_type="rope",
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:
            torch.nn.init.normal_(parameter, mean=1, std=0.3)
    return model.eval()


def save(model, folder):
    """The files of `--ckpt-format torch`, and the logits that the model gives."""
    stage = f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
    is_staged = model.config.pipeline_model_parallel_size > 1
    own = (
        folder / f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}{stage * is_staged}"
    )
    own.mkdir(parents=True)
    state = {
        "args": argparse.Namespace(model_type=ModelType.encoder_or_decoder, dtype=torch.float32),
        "iteration": 7,
        "model": model.state_dict_for_save_checkpoint(),
        "optimizer": {"state": {0: {"exp_avg": torch.full([3], float(dist.get_rank()))}}},
        "rng_state": [{"np_rng_state": np.random.get_state()}],
    }
    torch.save(state, own / "model_optim_rng.pt")

    length = TOKENS.shape[1]
    if not model.pre_process:
        hidden = torch.empty(length, 1, HIDDEN)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    future = torch.ones(1, 1, length, length).triu(1).bool()
    with torch.no_grad():
        output = model(TOKENS, torch.arange(length)[None], future)
    if not model.post_process:
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save((TOKENS, output[..., :GPT_VOCABULARY]), f"{folder}.logits")
    dist.barrier()


def reshard(folder, kv_heads):
    layout = write_gpt_layout(folder / "layout.yaml", kv_heads)
    meshes = ["--mesh", "tp=4", "--to-mesh", "tp=2,pp=2"]
    arguments = ["reshard", folder / "tp4", "--layout", layout, *meshes, "-o", folder / "resharded"]
    app.build().main(list(map(str, arguments)), standalone_mode=False)


# Megatron asks CUDA for the device, and for a random state that no dropout uses here.
@mock.patch.object(torch.cuda, "current_device", mock.Mock(return_value="cpu"))
@mock.patch.object(tensor_parallel.random.CudaRNGStatesTracker, "fork", contextlib.nullcontext)
def save_gpts():
    for kv_heads in (4, 2, 1):
        folder = Path(f"megatron_{kv_heads}")
        save(build(4, 1, kv_heads), folder / "tp4")
        if dist.get_rank() == 0:
            reshard(folder, kv_heads)
        dist.barrier()
        model = build(2, 2, kv_heads)
        weights = load_file(folder / "resharded" / f"rank{dist.get_rank()}.safetensors")
        missing, unexpected = model.load_state_dict(weights, strict=False)
        assert not unexpected
        assert all(name.endswith("._extra_state") for name in missing), missing
        save(model, folder / "tp2_pp2")
