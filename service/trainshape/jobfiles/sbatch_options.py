"""Reads options as sbatch does, so that no spelling of one escapes the check against the shape."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument, Reason, quote

# Those of Slurm 22.05 to 26.05. A site's plugins may add more, which pass as they are.
_NEEDS_VALUE = frozenset(
    """account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment
    constraint container container-id context core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file extra
    extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres
    gres-flags hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem
    mem-bind mem-per-cpu mem-per-gpu mem-update mincpus network nodefile nodelist nodes ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode
    output partition power prefer priority profile qos reservation resources runtime segment signal
    sockets-per-node switches tasks-per-node thread-spec threads-per-core time time-min tmp
    tres-bind tres-per-task uid wait-all-nodes wckey wrap""".split()  # noqa: SIM905
)
_KNOWN = _NEEDS_VALUE.union(
    """consolidate-segments contiguous exclusive external get-user-env help hold ignore-pbs nice
    no-kill no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot
    requeue resv-ports spread-job spread-segments stepmgr test-only usage use-min-nodes verbose
    version wait""".split()  # noqa: SIM905
)
_SHORT = dict(
    each.split("=")
    for each in """A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir
    d=dependency e=error F=nodefile G=gpus H=hold h=help i=input J=job-name k=no-kill L=licenses
    M=clusters m=distribution N=nodes n=ntasks O=overcommit o=output p=partition Q=quiet q=qos
    S=core-spec s=oversubscribe t=time V=version v=verbose W=wait w=nodelist x=exclude""".split()  # noqa: SIM905
)
_FREE_TEXT = ("comment", "extra", "job-name")
_LONG = re.compile(r"--([A-Za-z0-9][\w-]*)(?:(=| +)(.*))?", re.ASCII)
_PLAIN = re.compile(r"[\w%+,./:=@-]*", re.ASCII)
_CONTROL = re.compile(r"[\0-\x1f\x7f]")


class Option(NamedTuple):
    name: str
    """The long one, in full."""
    value: str | None = None

    def __str__(self) -> str:
        return f"--{self.name}" + ("" if self.value is None else f"={self.value}")

    def directive(self) -> str:
        """Its line in a script. sbatch has quoting rules of its own, and expands nothing."""
        if _CONTROL.search(self.value or ""):
            raise refusal(str(self), "has a control character, which no #SBATCH line can hold")
        if self.value is None or _PLAIN.fullmatch(self.value):
            return f"#SBATCH {self}"
        escaped = self.value.replace("\\", "\\\\").replace('"', '\\"')
        return f'#SBATCH --{self.name}="{escaped}"'


def read_options(texts: Iterable[str]) -> list[Option]:
    """Each text is one option. Its value follows `=` or a space, or is the next text."""
    options, rest = [], iter(texts)
    for text in rest:
        if _CONTROL.search(text):
            raise refusal(text, "has a control character, which no #SBATCH line can hold")
        for name, value in _split(text.lstrip()):
            if value is None and name in _NEEDS_VALUE:
                value = next(rest, None)
                if value is None or value.startswith("-"):
                    raise refusal(text, "needs a value")
            if name not in _FREE_TEXT and re.search(r" -+[A-Za-z]", value or ""):
                raise refusal(text, "holds several options; give each by itself")
            options.append(Option(name, value))
    return options


def refusal(option: str, problem: str) -> InvalidArgument:
    return InvalidArgument(Reason.INVALID_LAUNCH, f"the sbatch option {quote(option)} {problem}")


def _split(text: str) -> Iterator[Option]:
    if match := _LONG.fullmatch(text):
        name, separator, value = _full_name(match[1], text), match[2], match[3]
        if separator and separator != "=":
            value = value.strip() or None
            if value and (value[0] == "-" or name in _KNOWN - _NEEDS_VALUE):
                raise refusal(text, "is not one option; write --NAME or --NAME=VALUE")
        yield Option(name, value)
        return
    if not re.match("-[A-Za-z]", text):
        raise refusal(text, "is not an option, such as --time=02:00:00")
    # Short options may run together, as in -HN4.
    for end, letter in enumerate(text[1:].rstrip(), 2):
        if letter not in _SHORT:
            raise refusal(text, "is not one option of sbatch's; write --NAME or --NAME=VALUE")
        if _SHORT[letter] in _NEEDS_VALUE or letter == "k":
            yield Option(_SHORT[letter], text[end:].strip() or None)
            return
        yield Option(_SHORT[letter])


def _full_name(name: str, text: str) -> str:
    if name in _KNOWN:
        return name
    longer = sorted(each for each in _KNOWN if each.startswith(name))
    if len(longer) > 1:
        raise refusal(text, f"is ambiguous: it starts {', '.join(f'--{each}' for each in longer)}")
    return longer[0] if longer else name
