"""A job-submission backend: select a policy and a reference shape, then plan the job.

    python examples/submit_job.py [ACCELERATOR]

It needs a server that has examples/catalog.yaml applied.
"""

import os
import sys
from pathlib import Path

from trainshape.client import Client, InvalidArgument, NoTrainingConfiguration

HERE = Path(__file__).parent


def submit(client: Client, accelerator: str, lengths: list[int]) -> None:
    job = {
        "base_model": "acme/support-qwen3-8b",
        "account": "acme",
        "accelerator_type": accelerator,
        "max_seq_len": max(lengths),
        "run_evidence_only": True,
    }
    # One call, so both shapes come from one revision, and the job gets both or neither.
    policy, reference = client.batch_select_shapes(
        requests=[{**job, "trainer_role": role} for role in ("POLICY", "REFERENCE")]
    ).responses
    print(f"policy:    {policy.version.name}")
    print(f"reference: {reference.version.name}")

    # The pin keeps the plan on that version, even if the catalog moves on meanwhile.
    launch = client.plan_launch(
        job={**job, "training_shape": policy.version.name},
        slots={"hostfile": (HERE / "hostfile").read_text(), "exclude": "gpu01"},
        command=["train.py", "--name", "first try"],
    )
    for node in launch.nodes:
        print(f"{node.hostname}: {node.shell}")

    ranks = launch.ranks[0].axes["dp"].size
    plan = client.plan_batches(
        sample_lengths=lengths, shape=policy.version.name, data_parallel_size=ranks
    )
    print(f"{len(plan.batches)} batches on {ranks} data-parallel ranks, {plan.efficiency:.0%} full")


def main(accelerator: str = "H100") -> str | None:
    lengths = [int(line) for line in (HERE / "lengths.txt").read_text().split()]
    with Client(os.environ.get("TRAINSHAPE_TARGET", "127.0.0.1:50051")) as client:
        try:
            submit(client, accelerator, lengths)
        except NoTrainingConfiguration as miss:
            # Safe to show a customer. The id leads an operator to the cause, in the server's log.
            return f"{miss} (reference {miss.request_id})"
        except InvalidArgument as mistake:
            return f"{mistake.reason}: {mistake}"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
