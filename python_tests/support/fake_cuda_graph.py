"""CUDA graphs and streams for CPU tensors, with the rules of the real ones.

A capture changes no tensor and draws no random number. A replay runs no Python of the step: it
repeats the recorded ops, with the same scalar arguments, on the same memory.
"""

import contextlib
from unittest.mock import create_autospec

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lagkernels.training.solvers.gradient import cuda_graph
from lagkernels.utils import torch_compat

aten = torch.ops.aten


def _collect_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _synchronizes_with_host(op, args):
    """Whether on a GPU the op would read a value back, or copy a Python list there."""
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _collect_tensors(args[1]))
    if op is aten.lift_fresh.default:
        return args[0].dim() > 0
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


class FakeCudaGraph(TorchDispatchMode):
    """Records ops in `capture`, and repeats them in `replay`."""

    def __init__(self):
        super().__init__()
        self.ops, self.saved_values, self.addresses = [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _synchronizes_with_host(op, args):
            raise RuntimeError(f"{op} is not permitted in a capture")
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.saved_values += [(t.detach(), t.clone()) for t in _collect_tensors(value)]
        result = op(*args, **kwargs)
        self.ops.append((op, args, kwargs, result))
        self.addresses += [(t, t.data_ptr()) for t in _collect_tensors((args, kwargs))]
        return result

    @contextlib.contextmanager
    def capture(self):
        with torch.random.fork_rng([]), self:
            yield
        for tensor, saved_value in reversed(self.saved_values):
            tensor.copy_(saved_value)

    @torch.no_grad()
    def replay(self):
        assert all(t.data_ptr() == address for t, address in self.addresses), "a tensor has moved"
        for op, args, kwargs, result in self.ops:
            for captured, replayed in zip(
                _collect_tensors(result), _collect_tensors(op(*args, **kwargs)), strict=True
            ):
                if captured.data_ptr() != replayed.data_ptr():
                    captured.untyped_storage().copy_(replayed.untyped_storage())


def install_fake_graphs(monkeypatch):
    """Make training on the CPU use the CUDA graph code path."""
    fakes = {
        name: create_autospec(getattr(torch.cuda, name))
        for name in ("Stream", "current_stream", "stream", "device", "graph")
    }
    fakes["graph"].side_effect = lambda graph, **_: graph.capture()
    fakes["CUDAGraph"] = FakeCudaGraph
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(cuda_graph, "supports_cuda_graphs", lambda device: True)
    # A real capture is not a dispatch mode, so it runs the same ops as an eager step. With this,
    # eager steps also avoid the paths that are disabled under the fake's mode.
    monkeypatch.setattr(torch_compat, "get_dispatch_mode_count", lambda: 1)
