"""The lag op's CUDA routes, on a GPU or emulated, at the limits of their plans and sums."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels import data, lag_linear, models, training
from lagkernels.ops.common import cuda_driver
from lagkernels.ops.common.dispatch import record_routes
from lagkernels.ops.lag.cuda import fft, tensor_core
from lagkernels.ops.lag.cuda.launcher import CallPlan
from lagkernels.ops.lag.fallbacks import count_fallbacks
from lagkernels.ops.lag.problem import LagProblem
from python_tests.support.cases import HAS_GPU, create_lag_case
from python_tests.support.oracle import assert_close, assert_matches

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("_fill_new_tensors_with_nan")]

DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
KB, TENSOR_CORE = 1024, "cuda:tensor_core"
BF16, FP16 = torch.bfloat16, torch.float16


def assert_route_matches(route, case, dtype=torch.float32, tensors=None, grad=None):
    """Assert that `route` matches the oracle without a fallback to direct sums."""
    tensors, fallback_count = tensors or case.create_arguments(dtype, DEVICE), count_fallbacks()
    assert_matches(lambda **t: case.op(**t, backend=route), case.oracle, tensors, grad)
    assert count_fallbacks() == fallback_count


@pytest.fixture
def set_device_limits(monkeypatch, fresh_dispatcher):
    """Makes plans as for a device with less shared memory or another number of multiprocessors."""

    def set_limits(shared_bytes=None, multiprocessor_count=None):
        if shared_bytes:
            if shared_bytes > cuda_driver.get_max_shared_bytes(DEVICE):
                pytest.skip("this device has less shared memory")
            create_sequence = cuda_driver.KernelSequence

            def create_checked_sequence(device, launches, fields):
                assert max(launch.shared_bytes for launch in launches) <= shared_bytes
                return create_sequence(device, launches, fields)

            # A loaded kernel keeps its shared memory limit, so bypass the cache.
            monkeypatch.setattr(cuda_driver, "load_kernel", cuda_driver.load_kernel.__wrapped__)
            monkeypatch.setattr(cuda_driver, "get_max_shared_bytes", lambda _: shared_bytes)
            monkeypatch.setattr(cuda_driver, "KernelSequence", create_checked_sequence)
        if multiprocessor_count:
            monkeypatch.setattr(
                cuda_driver, "get_multiprocessor_count", lambda _: multiprocessor_count
            )

    return set_limits


def create_plan(planner, rows, maps, length, dtype=torch.float32):
    problem = LagProblem(rows, 1, maps, maps, length, length, None, dtype, (), DEVICE)
    planner(plan := CallPlan(problem, dtype), [True] * 5)
    return plan


# Together these cover each radix, as an inner pass and as the leaf.
@pytest.mark.parametrize(
    ("points", "dtype"),
    [*((points, torch.float32) for points in (24, 40, 64, 144, 320, 1536)), (720, torch.float64)],
    ids=str,
)
def test_fft_matches_the_reference_at_its_exact_length(points, dtype):
    assert_route_matches(
        "cuda", create_lag_case(points + 1, points, maps=(2, 2), activation="gelu", rows=3), dtype
    )


@pytest.mark.parametrize(
    ("shared_bytes", "max_lags", "dtype"),
    [
        (99 * KB, 6144, torch.float64),
        (163 * KB, 10240, torch.float32),
        (227 * KB, 14336, torch.float32),
    ],
    ids=str,
)
def test_fft_accepts_the_max_lag_count_of_each_device(
    set_device_limits, shared_bytes, max_lags, dtype
):
    """Its running sums no longer fit in shared memory."""
    set_device_limits(shared_bytes)
    assert_route_matches("cuda", create_lag_case(max_lags - 99, 100, rows=3), dtype)
    assert_route_matches("cuda", create_lag_case(100, max_lags - 99, rows=3), dtype)
    with pytest.raises(RuntimeError, match=f"k has {max_lags + 1} lags, .* holds {max_lags}"):
        lag_linear(*(torch.ones(n, device=DEVICE) for n in (5, max_lags + 1)), backend="cuda")


def test_fft_flushes_the_sums_of_a_long_span_twice(monkeypatch, fresh_dispatcher):
    monkeypatch.setattr(fft, "_choose_span_count", lambda *_: 1)
    assert_route_matches("cuda", create_lag_case(9, 12, rows=259))


def test_fft_does_not_round_dx_between_output_maps():
    assert_route_matches("cuda", create_lag_case(5, 4, maps=(1, 600), rows=2), FP16)


def test_spans_fill_one_wave_and_their_sums_are_bounded(set_device_limits):
    set_device_limits(227 * KB, 132)
    assert (
        0.95 * 132 * 4
        < 12 * create_plan(fft.plan_backward, 8768, 12, 720).fields.span_count
        <= 132 * 4
    )
    assert create_plan(fft.plan_backward, 7, 12, 720).fields.span_count == 4
    assert create_plan(tensor_core.plan_backward, 8768, 12, 720, BF16).fields.span_count == 11
    for planner, dtype in (fft.plan_backward, torch.float32), (tensor_core.plan_backward, BF16):
        fields = create_plan(planner, 10**6, 48, 4096, dtype).fields
        assert fields.span_count * fields.pair_sums_size * 4 <= 2**28


@pytest.mark.parametrize(
    ("lookback", "horizon", "maps", "activation"),
    [
        (256, 255, (2, 2), None),
        (257, 512, (2, 2), "gelu"),
        (768, 513, (2, 1), "relu"),
        (1023, 1024, (1, 2), None),
        (1025, 2048, (2, 2), "relu"),
        (4096, 2049, (1, 2), None),
        (301, 4095, (2, 1), None),
    ],
)
def test_tensor_core_fft_at_the_ends_of_each_size_matches_the_reference(
    lookback, horizon, maps, activation
):
    """In float16, whose error bound is the tighter one."""
    assert_route_matches(
        TENSOR_CORE,
        create_lag_case(lookback, horizon, maps=maps, activation=activation, rows=5),
        FP16,
    )


@settings(max_examples=12)
@given(
    lengths=st.tuples(st.integers(24, 256), st.integers(24, 256)),
    maps=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    channels=st.sampled_from([None, 2]),
    optional=st.sets(st.sampled_from(["alpha", "beta", "bias"])),
    rows=st.integers(1, 40),
    route=st.sampled_from([TENSOR_CORE, "cuda:direct"]),
)
def test_random_shapes_match_the_reference(lengths, maps, channels, optional, rows, route):
    case = create_lag_case(*lengths, maps=maps, channels=channels, optional=optional, rows=rows)
    assert_route_matches(route, case, BF16)


@pytest.mark.parametrize(("length", "rows"), [(40, 150), (1024, 45), (2048, 23)])
def test_tensor_core_backward_sums_several_chunks_with_99_kb_shared_memory(
    set_device_limits, length, rows
):
    set_device_limits(99 * KB, 1)
    assert_route_matches(TENSOR_CORE, create_lag_case(length, 130, maps=(1, 2), rows=rows), FP16)


def test_tensor_core_fft_accepts_one_output_map_of_4096_with_99_kb_shared_memory(set_device_limits):
    set_device_limits(99 * KB)
    assert_route_matches(TENSOR_CORE, create_lag_case(4096, 130, maps=(2, 1), rows=3), FP16)
    with pytest.raises(RuntimeError, match=r"L is 2049 and H is 2, .* at most 2048"):
        assert_route_matches(TENSOR_CORE, create_lag_case(2049, 2, maps=(1, 2)), FP16)


def test_tensor_core_fft_scales_each_row_and_map():
    """Magnitudes far outside float16's range, for which each pair's k compensates."""
    case = create_lag_case(100, 90, maps=(3, 3), rows=20)
    tensors = case.create_arguments(BF16, DEVICE)
    map_scales = torch.tensor([1e-12, 1, 1e12], device=DEVICE)[:, None]
    row_scales = torch.logspace(-9, 9, 20, device=DEVICE)[:, None, None]
    tensors["x"].data *= map_scales * row_scales
    tensors["k"].data /= map_scales
    tensors.pop("bias")

    def normalize_rows(function):
        return lambda **t: function(**t) / row_scales.to(t["x"].device, BF16)

    route = normalize_rows(lambda **t: case.op(**t, backend=TENSOR_CORE))
    assert_matches(route, normalize_rows(case.oracle), tensors)


@pytest.mark.parametrize("pattern", ["constant", "one-hot"])
def test_tensor_core_sums_stay_in_range_for_extreme_rows(set_device_limits, pattern):
    set_device_limits(multiprocessor_count=1)
    case = create_lag_case(4096, 4096, rows=32)
    tensors = case.create_arguments(FP16, DEVICE)
    rows = torch.full((32, 4096), 1.99) if pattern == "constant" else torch.eye(32, 4096)
    tensors["x"].data.copy_(rows)
    # Reversed, so that no gradient is a multiple of one value of k, which may be small by chance.
    assert_route_matches(TENSOR_CORE, case, tensors=tensors, grad=rows.flip(0) / 64)


@pytest.mark.parametrize(
    ("case", "dtype", "message"),
    [
        (create_lag_case(4097, 2), BF16, "L is 4097 and H is 2, and its kernels take at most 4096"),
        (create_lag_case(2, 2, maps=(33, 1)), FP16, "N is 33 and M is 1, .* at most 32 maps"),
    ],
)
def test_tensor_core_fft_error_states_its_limits(case, dtype, message):
    with pytest.raises(RuntimeError, match=message):
        case.op(**case.create_arguments(dtype, DEVICE), backend=TENSOR_CORE)


def test_unknown_variant_is_rejected():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(ValueError, match="no variant 'dense'"):
        lag_linear(x, x, backend="cuda:dense")


def test_lagnet_in_bfloat16_matches_the_reference_for_20_steps(data_directory):
    table = data.read_table(data_directory / "ETTh1.csv.gz")
    windows = data.Windows(data.standardised(table[:8640], 8640, DEVICE)[0], 96, 720)
    batches = torch.randint(len(windows), (20, 32 if HAS_GPU else 2), device=DEVICE)
    state, losses = copy.deepcopy(models.LagNet(96, 720, 7).state_dict()), {}
    recipe = training.recipe_for("lagnet")
    for backend in "reference", TENSOR_CORE:
        model = models.LagNet(96, 720, 7, backend=backend).to(DEVICE)
        model.load_state_dict(state)
        optimizer, losses[backend] = torch.optim.Adam(model.parameters(), 3e-3), []
        with record_routes() as routes:
            for history, target in map(windows.gather_batch, batches):
                with torch.autocast(DEVICE.type, BF16):
                    loss = recipe.compute_loss(model(history), target)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses[backend].append(loss.item())
        assert routes == {backend}
        # k must have changed enough for the losses to depend on the gradients.
        assert (model.net[1].k.cpu() - state["net.1.k"]).norm() > 0.1 * state["net.1.k"].norm()
    assert_close(*map(torch.tensor, losses.values()), FP16)
