"""A precision is quantized when its name says so."""

import pytest

from tests.support.catalogs import apply, selected, shape, version_name
from trainshape.domain.precisions import is_quantized

QUANTIZED = """W4A16 w8a8 W16A8 w4a16-g32 QLORA_4BIT 8-bit 4bit-bf16 FP8 MXFP8 NVFP4 MXFP4 FP8_MM_V2
    INT8 int4_g32 uint4 NF4 nf4-bf16 float8_e4m3fn F8_E4M3 e5m2 Q4_K_M IQ2_XS AWQ gptq-g32 qlora
    bf16-with-fp8-mixed fp8-bf16 quantized 1.58bit"""
FULL = """BF16 BFLOAT16 bf16-mixed bf16-true 16-mixed 32-true FP16 float16 FP32 TF32 fp64 W16A16
    16bit 32-bit half auto amp amp_bf16 mixed fp16_O2 unquantized non-quantized no_quant"""


@pytest.mark.parametrize("name", QUANTIZED.split())
def test_quantized(name):
    assert is_quantized(name)


@pytest.mark.parametrize("name", ["", *FULL.split()])
def test_full_precision(name):
    assert not is_quantized(name)


def test_a_larger_shape_in_full_precision_wins_over_a_quantized_one(start_server):
    client = start_server().client()
    apply(
        client,
        shape("small", accelerator_count=1, base_model_weight_precision="W4A16"),
        shape("large", base_model_weight_precision="bf16-mixed"),
    )
    assert selected(client) == version_name("large")
    assert selected(client, base_model_weight_precision="w4a16") == version_name("small")
