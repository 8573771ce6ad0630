"""The figures that open the page. Each is taken from its target's row further down."""

import re

from benchmarks.report import table

# For each section, its targets that are shown, and what a reader is told of them.
_HEADLINES = {
    "Selection": {
        "200 requests repeated, 1,000 shapes, PostgreSQL": (
            "Repeated selections, as a share of a gRPC server that does nothing"
        ),
        "every request different, 1,000 shapes, PostgreSQL": "The same when every request differs",
        "every request different, 30,000 shapes, cold, PostgreSQL": (
            "The same from cold, on 30,000 shapes"
        ),
        "a lone caller's median wait over the bare server's, PostgreSQL": (
            "A lone caller's wait, over that server's"
        ),
    },
    "Many tenants": {
        "share of the rate left beside five writes a second, PostgreSQL": (
            "Share of the rate left beside five writes a second, with 50,000 models"
        )
    },
    "Overload": {
        "goodput over the peak, PostgreSQL, 1 connection": (
            "Share of the peak rate left at four times the load"
        )
    },
    "Start and memory": {"seconds until it serves": "Seconds from the command to the first answer"},
    "Checks and proposals": {
        "share of requests with a proposal within 100 ms": (
            "Share of ordinary requests that get a proposal within 100 ms"
        )
    },
    "Idle ranks": {
        "`balance`, 1 batch a rank: % idle": (
            "Percent of the time that 8 ranks idle with balanced batches, as modelled"
        )
    },
    "Checkpoints": {
        "merge: times copying the files": "Time to merge a checkpoint, over that to copy its files"
    },
}


def summary(body: str) -> str:
    """`body` is the page's sections. A figure that has never been measured is left out."""
    rows = [
        (f"[{label}](#{section.lower().replace(' ', '-')})", *found.groups())
        for section, labels in _HEADLINES.items()
        for target, label in labels.items()
        if (found := re.search(rf"^\| {re.escape(target)} \| (.*?) \| (.*?) \|", body, re.M))
    ]
    return (
        "Where a database is used, these are PostgreSQL's. Each links to its method.\n\n"
        f"{table(('figure', 'measured', 'target'), rows)}\n"
    )
