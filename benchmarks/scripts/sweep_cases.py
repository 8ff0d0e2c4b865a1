"""Random shapes of each op for sweep.py, with the peers that could be the fastest on them."""

import functools
import math
import timeit
from typing import NamedTuple

import torch

import lagkernels
from benchmarks.baselines import lag as lag_baselines
from benchmarks.baselines import ridge as ridge_baselines
from benchmarks.baselines import tstruct as tstruct_baselines
from benchmarks.harness import create_autograd_call
from lagkernels import reference
from lagkernels.ops.lag.baselines import compute_lag_maps_by_fft

MAX_BYTES = 2**30
BYTE_SECONDS = 1e-10  # to read or write memory


def sample_size(rng, maximum, minimum=1):
    """Return a log-uniform integer from `minimum` to `maximum`."""
    return int(math.exp(rng.uniform(math.log(minimum), math.log(maximum + 1))))


def apply_layout(tensor, transposed):
    """Return `tensor`; if `transposed`, with its last two axes longer than 1 swapped in memory."""
    axes = [axis for axis, length in enumerate(tensor.shape) if length > 1][-2:]
    if not transposed or len(axes) < 2:
        return tensor
    return tensor.transpose(*axes).contiguous().transpose(*axes)


@functools.cache
def measure_multiply_add_seconds(dtype):
    """Return the seconds per multiply-add of torch's matmul in `dtype`."""
    a = torch.randn(192, 192).to(dtype)
    return min(timeit.repeat(lambda: a @ a, number=1, repeat=10)) / 192**3


def get_compute_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def get_nominal_multiply_add_seconds(dtype):
    """Return a constant, so that a seed gives the same shapes on every machine."""
    return 6e-12 * get_compute_dtype(dtype).itemsize


class LagShape(NamedTuple):
    rows: int
    channels: int
    maps_in: int
    maps_out: int
    lookback: int
    horizon: int
    transposed: bool

    @classmethod
    def sample_shape(cls, rng):
        maps = (sample_size(rng, 32), sample_size(rng, 32)) if rng.random() < 0.5 else (1, 1)
        channels = sample_size(rng, 32, 2) if rng.random() < 0.25 else 1
        lookback = sample_size(rng, 16_384)
        horizon = lookback if rng.random() < 1 / 3 else sample_size(rng, 16_384)
        return cls(
            sample_size(rng, 100_000), channels, *maps, lookback, horizon, rng.random() < 0.25
        )

    def __str__(self):
        variables = f" × {self.channels} variables" * (self.channels > 1)
        sides = f"{self.maps_in} × {self.lookback} → {self.maps_out} × {self.horizon}"
        return f"{self.rows} rows{variables}, {sides}" + ", transposed" * self.transposed

    def _estimate_peer_seconds(self, dtype, multiply_add_seconds):
        """Return the seconds of forward by a matrix and by torch.fft, or inf beyond MAX_BYTES."""
        rows, channels, maps_in, maps_out, lookback, horizon, _ = self
        pairs, itemsize = channels * maps_in * maps_out, get_compute_dtype(dtype).itemsize
        transferred_bytes = rows * channels * (maps_in * lookback + maps_out * horizon) * itemsize
        entries, points = pairs * lookback * horizon, (rows + 1) * pairs * (lookback + horizon + 8)
        estimates = (
            (
                entries * (rows * multiply_add_seconds + itemsize * BYTE_SECONDS),
                3 * entries * itemsize,
            ),
            (points * itemsize * 1.2e-9, 3 * points * itemsize),
        )
        return [
            seconds + transferred_bytes * BYTE_SECONDS
            if 3 * transferred_bytes + workspace_bytes <= MAX_BYTES
            else math.inf
            for seconds, workspace_bytes in estimates
        ]

    def estimate_seconds(self, dtype):
        return min(self._estimate_peer_seconds(dtype, get_nominal_multiply_add_seconds(dtype)))

    def create_tensors(self, dtype):
        variables = (self.channels,) * (self.channels > 1)
        pairs, lags = (*variables, self.maps_out, self.maps_in), self.lookback + self.horizon - 1
        x = torch.randn(self.rows, *variables, self.maps_in, self.lookback, dtype=dtype)
        return {
            "x": apply_layout(x, self.transposed),
            "k": torch.randn(*pairs, lags, dtype=dtype) / (self.maps_in * self.lookback) ** 0.5,
            "alpha": torch.rand(*pairs, self.horizon, dtype=dtype) + 0.5,
            "beta": torch.rand(*pairs, self.lookback, dtype=dtype) + 0.5,
            "bias": torch.randn(*variables, self.maps_out, self.horizon, dtype=dtype),
        }

    def get_op(self):
        return lagkernels.lag_maps

    def get_reference(self):
        matrix_seconds, fft_seconds = self._estimate_peer_seconds(
            torch.float32, get_nominal_multiply_add_seconds(torch.float32)
        )
        # The reference also builds its matrix, which costs as much as a few hundred rows.
        is_matrix_faster = (
            matrix_seconds * (1 + 300 / self.rows) < fft_seconds or fft_seconds == math.inf
        )
        return reference.lag_maps if is_matrix_faster else compute_lag_maps_by_fft

    def get_peers(self, dtype):
        matrix_seconds, fft_seconds = self._estimate_peer_seconds(
            dtype, measure_multiply_add_seconds(get_compute_dtype(dtype))
        )
        native_seconds = self._estimate_peer_seconds(dtype, measure_multiply_add_seconds(dtype))[0]
        peers = {"nn.Linear": native_seconds, "torch.fft": fft_seconds}
        if dtype.itemsize == 2:
            peers["nn.Linear in float32"] = matrix_seconds
        if dtype == torch.float32 and self.channels == 1 and not self.transposed:
            peers["oneDNN"] = matrix_seconds
        implementations = lag_baselines.IMPLEMENTATIONS | {
            "nn.Linear in float32": lag_baselines.create_float32_linear_call
        }
        max_seconds = max(5 * min(peers.values()), 2e-3)
        return {
            name: implementations[name] for name, seconds in peers.items() if seconds <= max_seconds
        }


class MixShape(NamedTuple):
    rows: int
    bases: int
    patches: int
    width: int
    dropout_p: float
    transposed: bool

    @classmethod
    def sample_shape(cls, rng):
        sizes = (
            sample_size(rng, 100_000),
            sample_size(rng, 32),
            sample_size(rng, 128),
            sample_size(rng, 16_384),
        )
        return cls(*sizes, rng.choice([0.0, 0.3]), rng.random() < 0.25)

    def __str__(self):
        options = ", dropout" * bool(self.dropout_p) + ", transposed" * self.transposed
        return f"{self.rows} rows, {self.patches} × {self.width}, {self.bases} bases{options}"

    def estimate_seconds(self, dtype):
        patch_count, itemsize = self.rows * self.patches, get_compute_dtype(dtype).itemsize
        if 5 * patch_count * (self.width + self.patches) * itemsize > MAX_BYTES:
            return math.inf
        products = patch_count * self.patches * (self.width + self.bases + 300)
        return (
            products * get_nominal_multiply_add_seconds(dtype)
            + 2 * patch_count * self.width * itemsize * BYTE_SECONDS
        )

    def create_tensors(self, dtype):
        values = torch.randn(self.rows, self.patches, self.width, dtype=dtype)
        return {
            "logits": torch.randn(self.rows, self.bases, dtype=dtype),
            "bases": torch.randn(self.bases, self.patches, self.patches, dtype=dtype),
            "values": apply_layout(values, self.transposed),
        }

    def get_op(self):
        return functools.partial(lagkernels.basis_mix, dropout_p=self.dropout_p)

    def get_reference(self):
        return functools.partial(reference.basis_mix, dropout_p=self.dropout_p)

    def get_peers(self, dtype):
        eager = functools.partial(tstruct_baselines.basis_mix, dropout_p=self.dropout_p)
        peers = {"eager in float32": wrap_in_float32(eager)} if dtype.itemsize == 2 else {}
        products = self.rows * self.patches**2 * self.width
        is_eager_slow = products * measure_multiply_add_seconds(dtype) > max(
            5 * self.estimate_seconds(dtype), 2e-3
        )
        if not (peers and is_eager_slow):
            peers["eager"] = eager
        return {name: functools.partial(create_autograd_call, peer) for name, peer in peers.items()}


class RidgeShape(NamedTuple):
    grams: int
    penalties: int
    features: int
    targets: int
    transposed: bool

    @classmethod
    def sample_shape(cls, rng):
        sizes = (
            sample_size(rng, 100_000),
            sample_size(rng, 32),
            sample_size(rng, 4096),
            sample_size(rng, 1024),
        )
        return cls(*sizes, rng.random() < 0.25)

    def __str__(self):
        systems = f"{self.grams} × {self.penalties} systems"
        return f"{systems}, {self.features} → {self.targets}" + ", transposed" * self.transposed

    def estimate_seconds(self, dtype):
        systems, features = self.grams * self.penalties, self.features
        workspace_bytes = (
            systems * features * (features + self.targets) * get_compute_dtype(dtype).itemsize
        )
        if 6 * workspace_bytes > MAX_BYTES:
            return math.inf
        products = systems * features**2 * (features / 6 + self.targets)
        return (
            3 * products * get_nominal_multiply_add_seconds(dtype)
            + 6 * workspace_bytes * BYTE_SECONDS
            + systems * 2e-6
        )

    def create_tensors(self, dtype):
        tensors = ridge_baselines.generate_systems(*self[:4], dtype=dtype)
        return tensors | {"rhs": apply_layout(tensors["rhs"], self.transposed)}

    def get_op(self):
        return lagkernels.ridge_solve

    def get_reference(self):
        return ridge_baselines.solve_by_triangular_solves

    def get_peers(self, dtype):
        peers = {
            name: f for name, f in ridge_baselines.IMPLEMENTATIONS.items() if name != "lagkernels"
        }
        # Torch has no Cholesky in half precision.
        return {
            name: functools.partial(
                create_autograd_call, wrap_in_float32(f) if dtype.itemsize == 2 else f
            )
            for name, f in peers.items()
        }


def wrap_in_float32(function):
    return lambda *tensors: function(*(t.float() for t in tensors)).to(tensors[0].dtype)


OPS = {"lag": LagShape, "mix": MixShape, "ridge": RidgeShape}
