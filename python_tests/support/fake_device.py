"""A second device for CPU tensors, which has CUDA's rules on mixing devices and on NumPy."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("cuda", 0)
_INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}
_ANY_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


def _find_device(value):
    is_name = isinstance(value, str) and value.startswith(("cpu", "cuda"))
    return torch.device(value) if is_name or isinstance(value, torch.device) else None


class FakeDeviceMode(TorchFunctionMode):
    """Keeps tensors that are put on "cuda" in host memory, and marks their storage."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if function == Tensor.device.__get__ and is_on_device(args[0]):
            return DEVICE
        if name in ("__get__", "_parse_to", "device", "untyped_storage"):
            return function(*args, **(kwargs or {}))
        devices = list(filter(None, map(_find_device, leaves)))
        uses_device = any(map(is_on_device, tensors))
        if name == "to" and len(tensors) == 2:
            uses_device = is_on_device(tensors[1])
        elif devices or name == "cpu":
            uses_device = any(device.type == "cuda" for device in devices)
        elif name in _ANY_DEVICES:
            uses_device = is_on_device(tensors[0])
        elif uses_device:
            assert name not in ("numpy", "__array__"), "a device tensor was converted to NumPy"
            indices = tree_leaves(args[1]) if name in _INDEXING and is_on_device(args[0]) else []
            for tensor in tensors:
                is_exempt = not tensor.dim() or any(tensor is index for index in indices)
                assert is_on_device(tensor) or is_exempt, f"{name} mixes devices"
        has_generator = any(isinstance(leaf, torch.Generator) for leaf in leaves)
        assert not (uses_device and has_generator), f"{name} has a CPU generator"

        if devices:
            args, kwargs = tree_map(lambda x: "cpu" if _find_device(x) else x, (args, kwargs))
        result = function(*args, **(kwargs or {}))
        is_move = name in ("to", "cpu", "as_tensor") and tensors
        if is_move and is_on_device(tensors[0]) != uses_device:
            result = result.clone()
        for tensor in tree_leaves(result) if uses_device else ():
            if isinstance(tensor, Tensor):
                tensor.untyped_storage().is_on_device = True
        return result
