import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.launch.processes import needs
from trainshape.domain.errors import InvalidArgument
from trainshape.slots import resolve_slots

REASONS = {
    "INVALID_POOL",
    "INVALID_HOSTFILE",
    "LIMIT_EXCEEDED",
    "CONFLICTING_FILTERS",
    "INVALID_FILTER",
    "INVALID_VISIBLE_DEVICES",
    "UNKNOWN_HOST",
    "UNKNOWN_SLOT",
    "EMPTY_SELECTION",
    "NOT_ENOUGH_SLOTS",
}

PIECES = [*"an012[]-,:@#={} \t\r\n\0\ufeff²٤", "n[1-2]", " slots=", " max-slots=", "GPU-", "99999"]
pieces = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@st.composite
def damaged(draw, valid):
    """`valid` with a part replaced: text near the grammar reaches deeper than random text."""
    start = draw(st.integers(0, len(valid)))
    end = draw(st.integers(start, len(valid)))
    return valid[:start] + draw(pieces | st.text(max_size=20)) + valid[end:]


@pytest.mark.parametrize(
    ("field", "valid"),
    [
        ("hostfile", "# pool\nn[01-02,7] slots=2 max_slots=4\r\na:4 # spare\n"),
        ("hostfile", "a,n[01-02,7],b:2\n"),
        ("include", "n[1-2]:0,1-2@n1"),
        ("exclude", "n[1-2]:0,1-2@n1"),
        ("visible_devices", "3,0, 1"),
    ],
)
@settings(max_examples=250)
@given(data=st.data(), num_nodes=st.integers(0, 2), num_gpus=st.integers(0, 2))
@pytest.mark.slow
def test_any_text_gives_an_answer_or_a_listed_reason(field, valid, data, num_nodes, num_gpus):
    fields = {"hostfile": "n1:4" if field == "visible_devices" else "n[1-2]:4"}
    fields[field] = data.draw(damaged(valid))
    try:
        hosts = resolve_slots(**fields, num_nodes=num_nodes, num_gpus=num_gpus).hosts
    except InvalidArgument as error:
        reason, message = error.reason, error.message
    else:
        assert hosts
        assert all(len(set(slots)) == len(slots) > 0 for slots in hosts.values())
        return
    assert reason in REASONS
    assert message.isprintable()


@st.composite
def pools_cut_in_two(draw):
    """A pool, some of its (host, slot) pairs and the rest, each in a random order."""
    names = st.text("abc-1", max_size=3).map("n{}".format)
    pool = draw(st.dictionaries(names, st.integers(1, 6), min_size=2, max_size=6))
    pairs = draw(st.permutations([(name, slot) for name in pool for slot in range(pool[name])]))
    cut = draw(st.integers(1, len(pairs) - 1))
    return pool, pairs[:cut], pairs[cut:]


def as_filter(pairs, pool):
    whole = [name for name in pool if all((name, slot) in pairs for slot in range(pool[name]))]
    return "@".join(whole + [f"{name}:{slot}" for name, slot in pairs if name not in whole])


@given(pools_cut_in_two())
def test_including_some_slots_equals_excluding_the_rest(cut):
    pool, some, rest = cut
    included = resolve_slots(pool=pool, include=as_filter(some, pool))
    excluded = resolve_slots(pool=pool, exclude=as_filter(rest, pool))
    assert list(included.hosts.items()) == list(excluded.hosts.items())
    pairs = [(name, slot) for name, slots in included.hosts.items() for slot in slots]
    assert pairs == sorted(some, key=lambda pair: (list(pool).index(pair[0]), pair[1]))


@needs("deepspeed")
@pytest.mark.filterwarnings("ignore:::torch", "ignore:::deepspeed")
@given(pools_cut_in_two(), st.booleans())
@pytest.mark.slow
def test_world_info_is_deepspeeds_own(cut, including):
    from deepspeed.launcher import runner

    pool, some, _ = cut
    lines = [f"{name} slots={count}\n" for name, count in pool.items()]
    include, exclude = (as_filter(some, pool), "") if including else ("", as_filter(some, pool))
    theirs = runner.parse_inclusion_exclusion(runner._parse_hostfile(lines), include, exclude)
    ours = resolve_slots("".join(lines), include=include, exclude=exclude)
    assert ours.world_info == runner.encode_world_info(theirs)
