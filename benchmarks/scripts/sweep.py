"""Times each op beside its fastest peer on random shapes, on the CPU.

python -m benchmarks.scripts.sweep [--op NAME] [--json PATH]
"""

import argparse
import functools
import itertools
import json
import random
import statistics
import sys
from pathlib import Path

import torch

from benchmarks.harness import create_autograd_call, measure_median_times
from benchmarks.scripts.sweep_cases import OPS
from lagkernels import _native
from lagkernels.utils.runtime import keep_freed_memory
from python_tests.support.oracle import TOLERANCES

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float64": torch.float64}
MODES = "forward", "with backward"
SMALL_CALL_SECONDS, MIN_SPEEDUP, SMALL_CALL_MIN_SPEEDUP = 50e-6, 0.9, 0.5


def sample_cases(op, seed, case_count, max_seconds):
    """Yield random shapes, cycling through the dtypes, thread counts and back ends."""
    rng, instruction_sets = random.Random(f"{op} {seed}"), _native.get_instruction_sets()
    backends = [None, "cpu:avx2"] if "avx2" in instruction_sets[1:] else [None]
    for backend, thread_count, dtype in itertools.islice(
        itertools.cycle(itertools.product(backends, (1, 2), DTYPES)), case_count
    ):
        shapes = (OPS[op].sample_shape(rng) for _ in itertools.count())
        # Backward takes about twice as long as forward.
        shape = next(
            shape for shape in shapes if 3 * shape.estimate_seconds(DTYPES[dtype]) <= max_seconds
        )
        yield shape, dtype, thread_count, backend


def run_seeded(call):
    """Run `call` from a fixed seed, so that the kernel and the reference use the same mask."""
    torch.manual_seed(1)
    return call()


def assert_relative_error(name, value, expected, dtype):
    """Apply the contract's tolerance. Up to 32 values can cancel, so their norm counts as >= 1."""
    expected = expected.detach()
    scale = expected.norm().clamp(min=expected.numel() <= 32 or not expected.any())
    error = (value.detach().reshape(expected.shape) - expected).norm() / scale
    assert error <= TOLERANCES[dtype], f"{name}: relative error {error:.2e}"


def measure_shape(shape, dtype, thread_count, backend):
    """Yield a timing record for each mode."""
    torch.manual_seed(0)
    torch.set_num_threads(thread_count)
    tensors = shape.create_tensors(DTYPES[dtype])
    op = functools.partial(shape.get_op(), backend=backend)
    grad = torch.randn_like(op(*tensors.values()))
    float64_tensors = {name: t.double() for name, t in tensors.items()}
    expected = run_seeded(
        create_autograd_call(shape.get_reference(), float64_tensors, grad.double())
    )
    for name, value in run_seeded(create_autograd_call(op, tensors, grad)).items():
        assert_relative_error(f"{name} of {shape}, {dtype}", value, expected[name], DTYPES[dtype])
    peers = shape.get_peers(DTYPES[dtype])
    for mode, output_grad in zip(MODES, (None, grad), strict=True):
        calls = {name: peer(tensors, output_grad) for name, peer in peers.items()}
        # Only the kernel has the oracle's mask. A peer may round more often than it does.
        if output_grad is None and not getattr(shape, "dropout_p", 0):
            for name, call in calls.items():
                assert_relative_error(
                    f"{name} on {shape}", call()["output"], expected["output"], torch.bfloat16
                )
        times = measure_median_times(
            {"lagkernels": create_autograd_call(op, tensors, output_grad), **calls}
        )
        seconds, peer = times.pop("lagkernels"), min(times, key=times.get)
        ratio = times[peer] / seconds
        case = {"shape": str(shape), "dtype": dtype, "threads": thread_count, "backend": backend}
        yield case | {"mode": mode, "seconds": seconds, "peer": peer, "ratio": ratio}


def get_min_speedup(record):
    return SMALL_CALL_MIN_SPEEDUP if record["seconds"] < SMALL_CALL_SECONDS else MIN_SPEEDUP


def print_report(records):
    print("| op | dtype | worst | median | best | below the threshold |")
    print("| --- | --- |" + " ---: |" * 4)
    for op, dtype in dict.fromkeys((record["op"], record["dtype"]) for record in records):
        group = [record for record in records if (record["op"], record["dtype"]) == (op, dtype)]
        ratios = [[record["ratio"] for record in group if record["mode"] == mode] for mode in MODES]
        cells = [
            " / ".join(f"{statistic(mode_ratios):.2f}" for mode_ratios in ratios)
            for statistic in (min, statistics.median, max)
        ]
        slow_count = sum(record["ratio"] < get_min_speedup(record) for record in group)
        print(f"| {op} | {dtype} | {' | '.join(cells)} | {slow_count} of {len(group)} |")
    print("\n| furthest below the threshold | dtype | threads | mode | ms | peer | speed-up |")
    print("| --- | --- | ---: | --- | ---: | --- | ---: |")
    for record in sorted(records, key=lambda record: record["ratio"] / get_min_speedup(record))[:5]:
        case = "{op}: {shape} | {dtype} | {threads} | {mode}".format(**record)
        print(
            f"| {case} | {record['seconds'] * 1e3:.3g} | {record['peer']} | {record['ratio']:.2f} |"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--op", choices=OPS, action="append", help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=204, help="the number of shapes per op")
    parser.add_argument("--seconds", type=float, default=1, help="the estimated maximum per call")
    parser.add_argument("--json", type=Path, help="the output path for all timings")
    arguments = parser.parse_args()
    keep_freed_memory()
    records = []
    for op in arguments.op or OPS:
        for case in sample_cases(op, arguments.seed, arguments.shapes, arguments.seconds):
            records += [{"op": op} | record for record in measure_shape(*case)]
            print(f"{len(records) // 2}: {op}, {case[0]}", file=sys.stderr)
    if arguments.json:
        arguments.json.write_text(json.dumps(records, indent=1))
    print_report(records)


if __name__ == "__main__":
    main()
