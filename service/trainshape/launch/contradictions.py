"""Flags of Megatron, Hugging Face and launchers that say something else than the shape does.

A flag may ask for less than was validated, such as a shorter sequence, but not for more.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument, Reason, quote
from trainshape.domain.precisions import float_format
from trainshape.domain.recipes import ActivationCheckpointing, DataSharding, Optimizer
from trainshape.domain.snapshots import ShardingScheme, Snapshot, TrainerMode
from trainshape.launch.flags import Flag, Flags
from trainshape.launch.mesh import mesh_axes
from trainshape.launch.script import program_of
from trainshape.v1.enums import Precision

# The scripts that are built on Hugging Face's Trainer each name the context in their own way.
TRAINER_CONTEXT = (
    *("max_length", "max_seq_length", "max_seq_len", "model_max_length"),
    *("block_size", "cutoff_len", "sequence_len"),
)
MEGATRON_CONTEXT = ("seq_length", "encoder_seq_length")
LORA_RANK = ("lora_r", "lora_rank")
CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")

_MICRO_BATCH = ("micro_batch_size", "per_device_train_batch_size")
_DEGREES = {
    "tp": ("tensor_model_parallel_size", "tp_size"),
    "pp": ("pipeline_model_parallel_size",),
    "cp": ("context_parallel_size",),
    "ep": ("expert_model_parallel_size",),
}
_STAGES = list(DataSharding)
_STRATEGIES = {
    "no_shard": DataSharding.DDP,
    "optim": DataSharding.ZERO1,
    "optim_grads": DataSharding.ZERO2,
    "shard_grad_op": DataSharding.ZERO2,
    "hybrid_shard_zero2": DataSharding.ZERO2,
}
_FULL_SIZE_ADAMS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")


class _Difference(NamedTuple):
    flag: Flag
    stated: str
    """What the shape has instead."""
    is_fatal: bool = True


def check_command(version_name: str, snapshot: Snapshot, command: Sequence[str]) -> list[str]:
    """Refuse a contradiction. Returns warnings, for differences with which the run may work."""
    flags = Flags(command)
    warnings = []
    for flag, stated, is_fatal in itertools.chain(
        _processes(snapshot, command),
        _degrees(snapshot, flags),
        _sizes(snapshot, flags),
        _global_batch(snapshot, flags),
        _precision(snapshot, flags),
        _savings(snapshot, flags),
    ):
        if is_fatal:
            raise InvalidArgument(
                Reason.COMMAND_CONTRADICTS_SHAPE,
                f"{quote(str(flag))} contradicts {version_name}, which has {stated}; change the "
                "flag, or ask for a shape that has what it needs",
                {"flag": flag.spelling, "name": version_name},
            )
        warnings.append(
            f"COMMAND_DIFFERS_FROM_SHAPE: the command has {quote(str(flag))}, "
            f"and the shape has {stated}"
        )
    return warnings


def _processes(snapshot: Snapshot, command: Sequence[str]) -> Iterator[_Difference]:
    """A launcher that the command itself starts, under DIRECT."""
    if program_of(command) not in ("torchrun", "tune", "accelerate"):
        return
    flags = Flags(list(itertools.takewhile(lambda each: not each.endswith(".py"), command)))
    for names, what, count in (
        (("nnodes", "num_machines"), "node_count", snapshot.node_count),
        (("nproc_per_node",), "accelerator_count", snapshot.accelerator_count),
        (("num_processes",), "world_size", snapshot.total_accelerators),
    ):
        for flag in flags.given(*names):
            if flag.number not in (0, count):
                yield _Difference(flag, f"{what}={count}")


def _degrees(snapshot: Snapshot, flags: Flags) -> Iterator[_Difference]:
    scheme = snapshot.trainer_sharding_scheme
    # A shape that says nothing of how it runs may have been validated with any degrees.
    is_stated = scheme != ShardingScheme() or snapshot.has_recipe
    for (axis, names), degree in zip(_DEGREES.items(), scheme.degrees, strict=True):
        stated = f"{axis}={degree}" if is_stated else f"no degrees, so its ranks assume {axis}=1"
        for flag in flags.given(*names):
            if flag.number not in (0, degree):
                yield _Difference(flag, stated, is_stated)
    if virtual := snapshot.recipe.virtual_pipeline_parallelism:
        for flag in flags.given("num_virtual_stages_per_pipeline_rank"):
            if flag.number not in (0, virtual):
                yield _Difference(flag, f"virtual_pipeline_parallelism={virtual}")


def _sizes(snapshot: Snapshot, flags: Flags) -> Iterator[_Difference]:
    recipe, context = snapshot.recipe, snapshot.max_supported_context_length
    for names, what, most in (
        ((*MEGATRON_CONTEXT, *TRAINER_CONTEXT), "context_length", context),
        (_MICRO_BATCH, "micro_batch_size", recipe.micro_batch_size),
        (LORA_RANK, "max_lora_rank", recipe.max_lora_rank),
    ):
        for flag in flags.given(*names):
            if 0 < most < flag.number:
                yield _Difference(flag, f"{what}={most}")
    # Where nothing limits the whole sequence, as in GRPO, its parts add up.
    parts = flags.given("max_prompt_length", "max_completion_length")
    if 0 < context < sum(part.number for part in parts) and not flags.given(*TRAINER_CONTEXT):
        yield _Difference(parts[-1], f"context_length={context} for the prompt and its completion")


def _global_batch(snapshot: Snapshot, flags: Flags) -> Iterator[_Difference]:
    """Another global batch takes the same memory, if the ranks can share it."""
    if not (batch := snapshot.recipe.global_batch_size):
        return
    micro = max(0, flags.number(*_MICRO_BATCH)) or snapshot.recipe.micro_batch_size
    step = (micro or 1) * mesh_axes(snapshot)["dp"].size
    stated = f"global_batch_size={batch}"
    for flag in flags.given("global_batch_size"):
        if flag.number % step:
            yield _Difference(flag, f"{stated}, and whose ranks take {step} sequences at a time")
        elif flag.number not in (0, batch):
            yield _Difference(flag, stated, is_fatal=False)
    for flag in flags.given("gradient_accumulation_steps"):
        if micro and flag.number * step not in (0, batch):
            yield _Difference(flag, f"{stated}, not {flag.number * step}", is_fatal=False)


def _precision(snapshot: Snapshot, flags: Flags) -> Iterator[_Difference]:
    precision = float_format(snapshot.base_model_weight_precision)
    if precision in (Precision.BF16, Precision.FP16):
        own, other = ("bf16", "fp16") if precision is Precision.BF16 else ("fp16", "bf16")
        stated = f"weight_precision={precision}"
        yield from (_Difference(flag, stated) for flag in flags.switched(True, other))
        # Without mixed precision, the weights may still be loaded in 16 bits.
        yield from (_Difference(flag, stated, False) for flag in flags.switched(False, own))


def _savings(snapshot: Snapshot, flags: Flags) -> Iterator[_Difference]:
    """Flags that turn off something with which the shape saves memory."""
    recipe = snapshot.recipe
    if recipe.activation_checkpointing is ActivationCheckpointing.FULL:
        less = flags.switched(False, *CHECKPOINTING) + flags.given("recompute_activations")
        less += [each for each in flags.given("recompute_granularity") if each.value == "selective"]
        yield from (_Difference(flag, "activation_checkpointing=FULL") for flag in less)
    if sharding := recipe.data_sharding:
        for flag in flags.given("fsdp", "data_parallel_sharding_strategy"):
            stages = [_STRATEGIES.get(word, sharding) for word in flag.value.split()]
            if any(_STAGES.index(stage) < _STAGES.index(sharding) for stage in stages):
                yield _Difference(flag, f"data_sharding={sharding}")
    if recipe.optimizer is Optimizer.ADAM_8BIT:
        wider = [flag for flag in flags.given("optim") if flag.value in _FULL_SIZE_ADAMS]
        yield from (_Difference(flag, "optimizer=ADAM_8BIT") for flag in wider)
    if snapshot.trainer_mode is TrainerMode.LORA_TRAINER:
        whole = flags.switched(False, "use_peft")
        yield from (_Difference(flag, "trainer_mode=LORA_TRAINER") for flag in whole)
