import pytest

from trainshape.slots import resolve_slots

pytestmark = pytest.mark.slow

LISTS = [
    "nodeA,nodeB[001,003],nodeC",
    "d05-[41-42]",
    "n[8-11],n[098-101],m[007,9,10-11]",
    "r[1-2]n[01-02,7],z",
    "z[3,1],a,,b,",
]


@pytest.mark.parametrize("hostlist", LISTS)
def test_a_list_has_the_hosts_that_slurm_prints(slurm, hostlist):
    printed = slurm.run("scontrol", "show", "hostnames", hostlist)
    assert list(resolve_slots(f"{hostlist}:2").hosts) == printed.split()
    assert list(resolve_slots(printed, default_slots=2, include=hostlist).hosts) == printed.split()
