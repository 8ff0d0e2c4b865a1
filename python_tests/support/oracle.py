"""Comparison of an op's output and gradients with the float64 reference."""

import torch

TOLERANCES = {
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.5e-2,
    torch.float64: 1e-12,
}


def assert_close(actual, expected, dtype=None, label="result"):
    """Assert that ‖actual − expected‖ / ‖expected‖ is within the contract's bound for `dtype`."""
    assert actual.shape == expected.shape, label
    tolerance = TOLERANCES[dtype or actual.dtype]
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    error, expected_norm = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * expected_norm, (
        f"{label}: relative error {error / expected_norm:.2e} > {tolerance}"
    )


def copy_to_float64(tensors):
    """Return float64 copies on the CPU, as new leaves."""
    return {
        name: t.detach().cpu().double().requires_grad_(t.requires_grad)
        for name, t in tensors.items()
    }


def run_forward_backward(function, tensors, grad=None):
    """Return the output and the required gradients by name, and the output gradient used."""
    output = function(**tensors)
    leaves = {name: t for name, t in tensors.items() if t.requires_grad}
    if grad is None:
        grad = torch.randn(output.shape)
    grad = grad.to(output)
    gradients = torch.autograd.grad(output, list(leaves.values()), grad) if leaves else ()
    return {"output": output, **dict(zip(leaves, gradients, strict=True))}, grad


def assert_matches(function, oracle, tensors, grad=None, dtype=None):
    """Compare the output and all gradients, at the tolerance of `dtype` or else of their own."""
    actual, grad = run_forward_backward(function, tensors, grad)
    expected, _ = run_forward_backward(oracle, copy_to_float64(tensors), grad)
    for name, value in actual.items():
        assert_close(value, expected[name], dtype, name)
    return actual


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
