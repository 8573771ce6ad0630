"""The flags of Hugging Face's `TrainingArguments`, and TRL's for what those lack."""

import json

from trainshape.domain.precisions import float_format, is_quantized
from trainshape.domain.recipes import (
    ActivationCheckpointing,
    DataSharding,
    Loss,
    Optimizer,
    StatePrecision,
)
from trainshape.domain.snapshots import Snapshot, TrainerMode
from trainshape.launch.contradictions import CHECKPOINTING, LORA_RANK, TRAINER_CONTEXT
from trainshape.launch.script import Script
from trainshape.launch.trainers.arguments import Arguments
from trainshape.launch.values import accumulation_steps
from trainshape.v1.enums import Launcher, Precision

# The Trainer has no flag for the context. Any other script is taken to have TRL's.
_CONTEXT_FLAGS = {
    "run_clm": "--block_size",
    "run_fim": "--block_size",
    "run_mlm": "--max_seq_length",
    # These limit the completion, and can't know how long the prompts are.
    "grpo": "",
    "rloo": "",
}
_DTYPES = {Precision.BF16: "bfloat16", Precision.FP16: "float16"}
_QUANTIZERS = {"QLORA_4BIT": "--load_in_4bit", "QLORA_8BIT": "--load_in_8bit"}
_ZERO_STAGES = {DataSharding.ZERO1: 1, DataSharding.ZERO2: 2, DataSharding.ZERO3: 3}
# With one of these, the command sets up its own sharding. The last four are Accelerate's.
_OWN_SHARDING = (
    *("deepspeed", "fsdp", "fsdp_config"),
    *("config_file", "accelerate_config", "use_deepspeed", "use_fsdp"),
)


def add_recipe(arguments: Arguments, snapshot: Snapshot, script: Script) -> None:
    recipe = snapshot.recipe
    _add_context(arguments, snapshot, script)
    _add_batch(arguments, snapshot)
    _add_precision(arguments, snapshot)
    checkpointing = recipe.activation_checkpointing
    if checkpointing:
        # There is no flag for some layers only, and all of them take no more memory.
        is_on = checkpointing is not ActivationCheckpointing.KEEP_ALL
        arguments.add("--gradient_checkpointing", str(is_on).lower(), unless=CHECKPOINTING)
    if recipe.loss in (Loss.CHUNKED_LOGITS, Loss.FUSED_CROSS_ENTROPY):
        arguments.add("--use_liger_kernel", "true", unless=["loss_type"])
    if recipe.offload_activations:
        arguments.add("--activation_offloading", "true")
    if snapshot.trainer_mode is TrainerMode.LORA_TRAINER:
        arguments.add("--use_peft", "true", unless=["use_lora", "use_peft_lora"])
        if rank := script.lora_rank or recipe.max_lora_rank:
            arguments.add("--lora_r", rank, unless=LORA_RANK)
    _add_optimizer(arguments, snapshot)
    if not arguments.flags.given(*_OWN_SHARDING):
        _add_sharding(arguments, snapshot, script)
    degrees = zip(("tp", "pp", "cp", "ep"), snapshot.trainer_sharding_scheme.degrees, strict=True)
    arguments.leave_out(
        **{axis: degree for axis, degree in degrees if degree > 1},
        optimizer_in_backward=recipe.optimizer_in_backward,
    )


def _add_context(arguments: Arguments, snapshot: Snapshot, script: Script) -> None:
    context = snapshot.max_supported_context_length
    # `run_clm.py`, `-m trl.scripts.grpo` or `trl grpo`, perhaps after another launcher's options.
    words = [each for each in script.command[1:] if each.endswith(".py")][:1]
    if script.launcher is not Launcher.DIRECT and script.command[0] != "-m":
        words = []
    words += script.command[: 2 if script.command[0] in ("-m", "trl") else 1]
    names = [each.removesuffix(".py").replace(".", "/").rpartition("/")[2] for each in words]
    flag = next((_CONTEXT_FLAGS[name] for name in names if name in _CONTEXT_FLAGS), "--max_length")
    if flag:
        arguments.add(flag, context, unless=TRAINER_CONTEXT)
    else:
        arguments.leave_out(context_length=context)


def _add_batch(arguments: Arguments, snapshot: Snapshot) -> None:
    recipe = snapshot.recipe
    if recipe.micro_batch_size:
        arguments.add("--per_device_train_batch_size", recipe.micro_batch_size)
    # A smaller micro batch in the command takes more steps to the same global batch.
    micro = arguments.flags.number("per_device_train_batch_size") or recipe.micro_batch_size
    if steps := accumulation_steps(snapshot, micro):
        arguments.add("--gradient_accumulation_steps", steps)
    else:
        arguments.leave_out(global_batch_size=recipe.global_batch_size)


def _add_precision(arguments: Arguments, snapshot: Snapshot) -> None:
    name, state = snapshot.base_model_weight_precision, snapshot.recipe.state_precision
    precision = float_format(name)
    if precision and precision in _DTYPES and not is_quantized(name):
        is_frozen = snapshot.trainer_mode is TrainerMode.LORA_TRAINER
        arguments.add(f"--{precision.lower()}", "true")
        if state is StatePrecision.PURE_16BIT or (is_frozen and state is None):
            arguments.add("--dtype", _DTYPES[precision], unless=["torch_dtype"])
    elif flag := _QUANTIZERS.get(name.upper()):
        arguments.add(flag, "true")
    else:
        arguments.leave_out(weight_precision=is_quantized(name))


def _add_optimizer(arguments: Arguments, snapshot: Snapshot) -> None:
    recipe = snapshot.recipe
    # Under ZeRO, it is DeepSpeed or FSDP that offloads it.
    is_paged = recipe.offload_optimizer and recipe.data_sharding not in _ZERO_STAGES
    if recipe.optimizer is Optimizer.OTHER_OPTIMIZER:
        arguments.leave_out(optimizer=not arguments.flags.given("optim") and recipe.optimizer)
    elif recipe.optimizer is Optimizer.ADAM_8BIT:
        arguments.add("--optim", "paged_adamw_8bit" if is_paged else "adamw_bnb_8bit")
    elif is_paged:
        arguments.add("--optim", "paged_adamw_32bit")


def _add_sharding(arguments: Arguments, snapshot: Snapshot, script: Script) -> None:
    recipe = snapshot.recipe
    if recipe.data_sharding is None or not (stage := _ZERO_STAGES.get(recipe.data_sharding)):
        arguments.leave_out(offload_parameters=recipe.offload_parameters)
        return
    if recipe.shard_group_size != snapshot.total_accelerators:
        arguments.leave_out(shard_group_size=recipe.shard_group_size)
    offloads = {"optimizer": recipe.offload_optimizer, "param": recipe.offload_parameters}
    offloaded = [part for part, is_offloaded in offloads.items() if is_offloaded]
    # FSDP has no first stage, keeps no second copy of the weights, and offloads both or neither.
    if (
        script.launcher is Launcher.DEEPSPEED
        or stage == 1
        or recipe.state_precision is StatePrecision.MASTER_WEIGHTS
        or len(offloaded) == 1
    ):
        arguments.add("--deepspeed", _deepspeed_config(stage, offloaded))
    else:
        strategy = "full_shard" if stage == 3 else "shard_grad_op"
        arguments.add("--fsdp", f"{strategy} auto_wrap{' offload' if offloaded else ''}")


def _deepspeed_config(stage: int, offloaded: list[str]) -> str:
    """The Trainer takes JSON in place of a file's name, and fills in each `auto` from its flags."""
    zero: dict[str, object] = {"stage": stage}
    zero |= {f"offload_{part}": {"device": "cpu"} for part in offloaded}
    if stage == 3:
        # Without this, the model that the Trainer saves has no weights.
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    config = {
        "zero_optimization": zero,
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    return json.dumps(config, separators=(",", ":"))
