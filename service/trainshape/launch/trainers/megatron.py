"""The flags of Megatron-LM's `megatron/training/arguments.py`."""

from trainshape.domain.precisions import float_format, is_quantized
from trainshape.domain.recipes import (
    ActivationCheckpointing,
    ContextParallelStyle,
    DataSharding,
    Loss,
    Optimizer,
    StatePrecision,
)
from trainshape.domain.snapshots import Snapshot, TrainerMode
from trainshape.launch.contradictions import MEGATRON_CONTEXT
from trainshape.launch.script import Script
from trainshape.launch.trainers.arguments import Arguments
from trainshape.v1.enums import Precision

_FSDP_STRATEGIES = {DataSharding.ZERO2: "optim_grads", DataSharding.ZERO3: "optim_grads_params"}
_VIRTUAL = "num_virtual_stages_per_pipeline_rank"
# Each of these settles the virtual stages, and Megatron takes only one of them.
_LAYOUTS = (
    "pipeline_model_parallel_layout",
    "num_layers_per_virtual_pipeline_stage",
    "hybrid_layer_pattern",
)
# Nor does it take a layout beside one of these.
_UNEVEN_SPLITS = (
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)


def add_recipe(arguments: Arguments, snapshot: Snapshot, script: Script) -> None:
    recipe = snapshot.recipe
    _add_degrees(arguments, snapshot)
    _add_stages(arguments, snapshot)
    arguments.add("--seq-length", snapshot.max_supported_context_length, unless=MEGATRON_CONTEXT)
    if recipe.micro_batch_size:
        arguments.add("--micro-batch-size", recipe.micro_batch_size)
    if recipe.global_batch_size:
        schedule = ["step_batch_size_schedule"]
        arguments.add("--global-batch-size", recipe.global_batch_size, unless=schedule)
    _add_precision(arguments, snapshot)
    _add_sharding(arguments, snapshot)
    _add_checkpointing(arguments, recipe.activation_checkpointing)
    if recipe.loss is Loss.FUSED_CROSS_ENTROPY:
        arguments.add("--cross-entropy-loss-fusion")
    if recipe.offload_optimizer:
        arguments.add("--optimizer-cpu-offload")
        arguments.add("--use-precision-aware-optimizer")
    arguments.leave_out(
        trainer_mode=snapshot.trainer_mode is TrainerMode.LORA_TRAINER and snapshot.trainer_mode,
        state_precision=recipe.state_precision is StatePrecision.PURE_16BIT
        and recipe.state_precision,
        optimizer=recipe.optimizer is not Optimizer.ADAM
        and not arguments.flags.given("optimizer", "exp_avg_dtype")
        and recipe.optimizer,
        loss=recipe.loss is Loss.CHUNKED_LOGITS and recipe.loss,
        offload_parameters=recipe.offload_parameters,
        offload_activations=recipe.offload_activations,
        optimizer_in_backward=recipe.optimizer_in_backward,
    )


def _add_degrees(arguments: Arguments, snapshot: Snapshot) -> None:
    scheme = snapshot.trainer_sharding_scheme
    tp, pp, cp, ep = scheme.degrees
    arguments.add("--tensor-model-parallel-size", tp)
    arguments.add("--pipeline-model-parallel-size", pp)
    if cp > 1:
        arguments.add("--context-parallel-size", cp)
        if snapshot.recipe.context_parallel_style is ContextParallelStyle.ULYSSES:
            arguments.add("--cp-comm-type", "a2a")
    if ep > 1:
        arguments.add("--expert-model-parallel-size", ep)
        # Its default is tp, which makes other groups than the plan's.
        arguments.add("--expert-tensor-parallel-size", 1)
    if scheme.sequence_parallelism:
        arguments.add("--sequence-parallel")


def _add_stages(arguments: Arguments, snapshot: Snapshot) -> None:
    recipe, flags = snapshot.recipe, arguments.flags
    if flags.given(*_LAYOUTS):
        return
    if recipe.pipeline_layers and not flags.given(_VIRTUAL, *_UNEVEN_SPLITS):
        # E is the embedding, t a layer, m a layer of multi-token prediction, and L the loss.
        stages = "|".join(f"t*{count}" if count else "" for count in recipe.pipeline_layers)
        extra = flags.number("mtp_num_layers")
        layout = f"E{stages}{f'm*{extra}' if extra > 0 else ''}L"
        arguments.add("--pipeline-model-parallel-layout", layout)
        return
    arguments.leave_out(pipeline_layers=bool(recipe.pipeline_layers))
    if recipe.virtual_pipeline_parallelism > 1:
        arguments.add("--num-virtual-stages-per-pipeline-rank", recipe.virtual_pipeline_parallelism)


def _add_precision(arguments: Arguments, snapshot: Snapshot) -> None:
    name = snapshot.base_model_weight_precision
    precision = float_format(name)
    if precision is None:
        arguments.leave_out(weight_precision=is_quantized(name))
        return
    # What isn't computed in 8 or 4 bits is in bf16.
    arguments.add("--fp16" if precision is Precision.FP16 else "--bf16", unless=["fp16"])
    if precision is Precision.FP8:
        is_scaled_in_blocks = "mx" in name.lower()
        arguments.add("--fp8-format", "e4m3" if is_scaled_in_blocks else "hybrid")
        if is_scaled_in_blocks:
            arguments.add("--fp8-recipe", "mxfp8")
    elif precision is Precision.FP4:
        arguments.add("--fp4-format", "e2m1")


def _add_sharding(arguments: Arguments, snapshot: Snapshot) -> None:
    recipe = snapshot.recipe
    if recipe.data_sharding in (None, DataSharding.DDP) or arguments.flags.given("use_torch_fsdp2"):
        return
    arguments.add("--use-distributed-optimizer")
    if strategy := _FSDP_STRATEGIES.get(recipe.data_sharding):
        arguments.add("--use-megatron-fsdp")
        arguments.add("--data-parallel-sharding-strategy", strategy)
        arguments.add("--ckpt-format", "fsdp_dtensor")  # It starts with no other.
    if group := recipe.shard_group_size:
        tp, pp, _, _ = snapshot.trainer_sharding_scheme.degrees
        copies, left = divmod(snapshot.total_accelerators // (tp * pp), group)
        if left:
            arguments.leave_out(shard_group_size=group)
        elif copies > 1:
            arguments.add("--num-distributed-optimizer-instances", copies)


def _add_checkpointing(arguments: Arguments, kind: ActivationCheckpointing | None) -> None:
    if kind is ActivationCheckpointing.SELECTIVE:
        arguments.add("--recompute-granularity", "selective", unless=["recompute_activations"])
    elif kind is ActivationCheckpointing.FULL:
        arguments.add("--recompute-granularity", "full")
        arguments.add("--recompute-method", "uniform")
        arguments.add("--recompute-num-layers", 1)
