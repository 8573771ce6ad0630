"""What the name of a precision says. Names are free text, and every framework has its own."""

import functools
import re

_QUANTIZED = re.compile(
    r"""
    (fp|float|int|nf|bf)[_ -]?[1-8](?![0-9])  # FP8, MXFP4, float8_e4m3fn, INT8, NF4
    | (?<![0-9])[1-8][_ -]?bit                # QLORA_4BIT, 8-bit
    | (?<![a-z])(w[0-9]+a|[wqfi]|iq)[1-8](?![0-9])  # W4A16, W16A8, Q4_K_M, F8
    | e[2-5]m[1-3] | awq | gptq | hqq | aqlm | qlora | bnb | bitsandbytes | ternary | 1\.58
    | (?<!un)(?<!de)(?<!no[_ -])(?<!no[nt][_ -])quant
    """,
    re.IGNORECASE | re.VERBOSE,
)


@functools.lru_cache(maxsize=1024)
def is_quantized(precision: str) -> bool:
    """Whether the name says so. `bf16-mixed`, `TF32`, `auto` and an empty name don't."""
    return bool(_QUANTIZED.search(precision))
