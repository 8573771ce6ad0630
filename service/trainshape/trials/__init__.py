"""Trials: run a version here or on Slurm, and turn its log into a run to report."""

from trainshape.trials.local import LocalJob
from trainshape.trials.slurm import SlurmJob
from trainshape.trials.trial import Job, job_for, length_limit, run_of, run_to_end, trial_failed

__all__ = [
    "Job",
    "LocalJob",
    "SlurmJob",
    "job_for",
    "length_limit",
    "run_of",
    "run_to_end",
    "trial_failed",
]
