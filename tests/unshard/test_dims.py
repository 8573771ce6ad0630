"""The grammar of layouts."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainshape.domain.errors import InvalidArgument
from trainshape.unshard import plan_unshard
from trainshape.unshard.dims import parse_dims

# The grammar again, as one pattern. It can't tell that a name is used twice.
_NAME = r"[A-Za-z_]\w*"
_AXIS = rf"(?!(?:zigzag|natural|sharded|partial|avg|replicated)\b){_NAME}"
_ITEM = rf"\s*{_AXIS}\s*(?:[:,]\s*(?:zigzag|natural|sharded|partial|avg)\s*)?"
_LIST = rf"{_ITEM}(?:,{_ITEM})*"
_DIM = rf"(?:1|(?:{_NAME}|\({_NAME}(?:\*{_NAME})+\))(?:\[{_LIST}\]|\({_LIST}\))?)"
_DECLARATION = rf"{_AXIS}:(?:replicated|partial|avg)"
_LAYOUT = re.compile(
    rf"(?=.*\S)\s*(?:{_DIM}(?:\s+{_DIM})*)?\s*(?:#\s*(?:{_DECLARATION}(?:\s+{_DECLARATION})*)?)?\s*",
    re.ASCII | re.DOTALL,
)

_VALID = ["b[dp] s(cp, zigzag,sp) 1 (n*d)[tp:partial] # ep:replicated x:avg", "#dp:avg", "a b"]
_PIECES = [*"[]()*,:# \t1aé\0", "tp", "zigzag", "avg", "replicated", ""]


@st.composite
def near_misses(draw):
    tokens = re.findall(r"\w+|.", draw(st.sampled_from(_VALID)))
    start = draw(st.integers(0, len(tokens)))
    tokens[start : start + draw(st.integers(0, 3))] = [draw(st.sampled_from(_PIECES))]
    return "".join(tokens)


@settings(max_examples=1500)
@given(near_misses() | st.lists(st.sampled_from(_PIECES)).map("".join) | st.text())
@pytest.mark.slow
def test_any_text_gives_a_plan_or_a_position(text):
    every_word_an_axis = dict.fromkeys(re.findall(r"\w+", text), (0, 1))
    try:
        plan_unshard(text, [every_word_an_axis])
    except InvalidArgument as error:
        reason, message, position = error.reason, str(error), int(error.metadata["position"])
    else:
        assert _LAYOUT.fullmatch(text)
        return
    assert reason == "INVALID_DIMS"
    assert f"position {position}:" in message
    assert 0 <= position <= len(text)
    assert "used twice" in message or not _LAYOUT.fullmatch(text)


@pytest.mark.parametrize(
    "marked",
    [
        "^",
        "  ^",
        "h[^]",
        "h[tp^)",
        "h[tp,^",
        "h[tp:^zigzg]",
        "h[tp:^replicated]",
        "h[tp,^replicated]",
        "h[^zigzag]",
        "s[cp,zigzag,^natural]",
        "s[cp:zigzag^+partial]",
        "h[tp ^dp]",
        "h[tp]^d",
        "h ^[tp]",
        "1^[tp]",
        "^12",
        "h^é",
        "h ^\0",
        "(a^)",
        "(a ^* b)",
        "(a*^a)",
        "a (b*^a)",
        "h ^h",
        "h[tp] # ^tp:replicated",
        "h # tp^",
        "h # tp:^zigzag",
        "h # dp:^=moe_dp",
        "h # tp: ^replicated",
        "h # tp:avg ^# dp:avg",
        "d " + "x" * 1022 + "^x",
        " ".join(f"d{index}" for index in range(40)) + " ^]",
    ],
    ids=lambda marked: repr(marked[-30:]),
)
def test_names_the_position_of_the_mistake(marked):
    with pytest.raises(InvalidArgument, match=f"position {marked.index('^')}:") as refusal:
        parse_dims(marked.replace("^", ""))
    assert refusal.value.reason == "INVALID_DIMS"


@pytest.mark.parametrize("count", [33, 1_000_000])
def test_too_many_dims(count):
    with pytest.raises(InvalidArgument, match="at most 32 dims") as refusal:
        parse_dims("1 " * count)
    assert refusal.value.reason == "LIMIT_EXCEEDED"


@pytest.mark.parametrize(
    ("text", "names"),
    [("1 1 avg", ["", "", "avg"]), ("tp[tp]", ["tp"]), ("#", []), ("x" * 1024, ["x" * 1024])],
    ids=["ones and a keyword", "named as its axis", "a scalar", "the longest"],
)
def test_odd_but_valid(text, names):
    assert [dim.name for dim in parse_dims(text).dims] == names
