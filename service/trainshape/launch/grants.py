"""Whether a node's slots are among the GPUs that Slurm granted the job which asks for them."""

from collections.abc import Mapping, Sequence

from trainshape.domain.errors import InvalidArgument, Reason, quote

# A mask counts GPUs as the job's processes do, even where a cgroup renumbers them. Slurm's own
# variables count as the host does, so they come last.
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_SLURM_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_ROCR = "ROCR_VISIBLE_DEVICES"


def check_grant(
    hostname: str,
    mask: Mapping[str, str],
    hostnames: Sequence[str],
    environment: Mapping[str, str],
) -> list[str]:
    """Refuse a node whose variables, `mask`, choose a GPU outside the grant in `environment`.

    `hostnames` are the whole plan's. Returns a warning if the grant is that of another of them.
    """
    # ROCm applies its own mask first, and HIP's then counts from 0 among what is left.
    first = (_ROCR,) if "HIP_VISIBLE_DEVICES" in mask else ()
    variable = next((name for name in (*first, *_MASKS, *_SLURM_GPUS) if name in environment), None)
    if not variable or not environment.keys() & {"SLURM_JOB_ID", "SLURM_JOBID", *_SLURM_GPUS}:
        return []
    here = environment.get("SLURMD_NODENAME")
    if here != hostname and here in hostnames:
        return [
            f"GRANT_NOT_CHECKED: this is {here}, and Slurm may have granted other GPUs on "
            f"{hostname}; ask for its line there"
        ]
    granted = [entry.strip() for entry in environment[variable].split(",") if entry.strip()]
    source = variable
    if variable == _ROCR:
        granted, source = list(map(str, range(len(granted)))), f"counted within {_ROCR}"
    used = mask["CUDA_VISIBLE_DEVICES"]
    if set(used.split(",")) <= set(granted):
        return []
    raise InvalidArgument(
        Reason.INVALID_LAUNCH,
        f"the plan uses GPUs {used} of {hostname}, and this Slurm job was granted "
        f"{quote(','.join(granted))} ({source}); choose those with --include or "
        "--visible-devices, or submit the file of `trainshape job --format sbatch`, which keeps "
        "the grant",
    )
