"""Every Triton launch of the GPU benchmarks and the contract's cases, compiled in each dtype."""

import pytest
import torch

from benchmarks.ops.test_lag_speed import GPU_SHAPES as LAG_SHAPES
from benchmarks.ops.test_mix_speed import GPU_SHAPES as MIX_SHAPES
from lagkernels.ops.lag import problem as lag_problem
from lagkernels.ops.lag import triton as lag_triton
from lagkernels.ops.mix import problem as mix_problem
from lagkernels.ops.mix import triton as mix_triton
from python_tests.support.cases import CASES, create_lag_case, create_mix_case
from python_tests.support.triton_addresses import find_misaligned_accesses
from python_tests.support.triton_compiler import (
    TENSOR_CORE_KERNELS,
    compile_for_architecture,
    find_faults,
    needs_compiler,
)

pytestmark = needs_compiler

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Of the first argument, and of the parameters.
DTYPES = {"bf16": (BF16, BF16), "fp16": (FP16, FP16), "fp32": (FP32, FP32)}
AUTOCAST_DTYPES = {"autocast": (BF16, FP32)}

BENCHMARK_CASES = [
    *(
        create_lag_case(lookback, horizon, maps=(maps, maps), rows=rows)
        for rows, maps, lookback, horizon in dict.fromkeys(shape[:4] for shape in LAG_SHAPES)
    ),
    *(
        create_mix_case(4, patches, width, dropout_p=p, rows=rows)
        for rows, patches, width in MIX_SHAPES
        for p in (0.0, 0.1)
    ),
]
CONTRACT_CASES = [case for case in CASES if "triton" in case.gpu_target_ids]

# Other architectures get the same or smaller tiles, so a long and a short call per op suffice.
SAMPLED_CASES = [BENCHMARK_CASES[0], BENCHMARK_CASES[1], *BENCHMARK_CASES[-6:-2]]
MATRIX = [
    (90, BENCHMARK_CASES, DTYPES | AUTOCAST_DTYPES),
    (90, CONTRACT_CASES, DTYPES),
    *((architecture, SAMPLED_CASES, DTYPES) for architecture in (80, 89, 100, 120)),
]


def iterate_launches():
    """By default a case has one dtype, in turn, and other architectures have one case per op."""
    for row_index, (architecture, cases, dtypes_by_name) in enumerate(MATRIX):
        for case_index, case in enumerate(cases):
            is_default_case = architecture == 90 or case_index in (1, 3)
            default_name = list(dtypes_by_name)[(row_index + case_index) % len(dtypes_by_name)]
            for name, dtypes in dtypes_by_name.items():
                yield pytest.param(
                    architecture,
                    case,
                    dtypes,
                    id=f"sm_{architecture}-{case.name}-{case.rows}rows-{name}",
                    marks=()
                    if is_default_case and name == default_name
                    else pytest.mark.exhaustive,
                )


def run_triton_routes(case, dtypes):
    """Run forward and backward by each route on meta tensors, and return the first tensor."""
    with torch.device("meta"):
        sample = case.create_sample(case.rows)
    sample = {name: t.to(dtypes[index > 0]) for index, (name, t) in enumerate(sample.items())}
    arguments = case.create_registered_call(sample, None)[1][:-2]
    if "x" in sample:
        tensors, problem = arguments[:5], lag_problem.build_problem(arguments[:5], *arguments[5:])
        kernels = [lag_triton.create_kernel(problem, variants) for variants in ([], ["dense"])]
    else:
        tensors, problem = arguments[:4], mix_problem.build_problem(arguments[:4], *arguments[4:])
        kernels = [mix_triton.create_kernel(problem, [])]
    for kernel in kernels:
        out, saved = kernel.forward(tensors, True)
        needs = [t is not None and t.is_floating_point() for t in tensors]
        kernel.backward(out, tensors, saved, needs)
    return tensors[0]


@pytest.mark.parametrize(("architecture", "case", "dtypes"), list(iterate_launches()))
def test_launches_compile_without_faults(architecture, case, dtypes):
    with compile_for_architecture(architecture) as launches:
        first_tensor = run_triton_routes(case, dtypes)
    # With an unaligned width, patches start at any address, so the mixer accesses single values.
    has_unaligned_width = (
        case.name.startswith("basis_mix") and first_tensor.shape[-1] * first_tensor.itemsize % 16
    )
    allowed_faults = {"no 16-byte copies", "unpipelined loads"} if has_unaligned_width else set()
    assert any(launch.kernel.name in TENSOR_CORE_KERNELS for launch in launches)
    for launch in launches:
        kernel = launch.kernel
        assert (
            find_faults(kernel, architecture, kernel.name in TENSOR_CORE_KERNELS) <= allowed_faults
        ), kernel.name
        # The compiler's alignment analysis is the same for every architecture.
        if architecture == 90:
            assert not find_misaligned_accesses(launch), kernel.name
