"""A simulated GPU: tensors stay on the CPU, and have a flag instead of a device."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
CROSS_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}


def _get_storage(tensor):
    """Return the object that has the flag. Views share their storage."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def is_on_device(tensor):
    return getattr(_get_storage(tensor), "on_pretend_device", False)


def _list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _flag_tensors(result):
    for tensor in _list_tensors(result):
        _get_storage(tensor).on_pretend_device = True
    return result


def _is_device(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


class PretendDevice(TorchFunctionMode):
    """Raises where CUDA would: on mixed devices, and on `numpy()`. Backward passes are not checked.

    `transfers` lists the operations that copied a tensor between the host and the device.
    """

    def __init__(self):
        super().__init__()
        self.transfers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and func.__self__ is Tensor.device:
            return DEVICE if is_on_device(args[0]) else func(*args)
        if name == "__get__" and func.__self__ is Tensor.grad and is_on_device(args[0]):
            return _flag_tensors(func(*args))
        if name in ("to", "cpu"):
            return self._move_tensor(func, args, kwargs)
        inputs = _list_tensors((args, kwargs))
        marked = [is_on_device(tensor) for tensor in inputs]
        if (device := kwargs.get("device")) is not None:
            if _is_device(device) and kwargs.get("generator") is not None:
                raise RuntimeError(f"{name} is given a CPU generator for the device")
            if _is_device(device) and name in ("tensor", "as_tensor") and not any(marked):
                self.transfers.append(name)
            result = func(*args, **kwargs | {"device": "cpu"})
            return _flag_tensors(result) if _is_device(device) else result
        is_mixed = any(marked) and any(each.dim() and not is_on_device(each) for each in inputs)
        if is_mixed or (any(marked) and name in ("tolist", "new_tensor")):
            self.transfers.append(name)
        if not any(marked) or name in CROSS_DEVICE_FUNCTIONS or name == "_parse_to":
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the device cannot become an array")
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(name, args, marked[0])
        elif any(tensor.dim() and not is_on_device(tensor) for tensor in inputs):
            raise RuntimeError(f"{name} is given tensors on two devices")
        result = func(*args, **kwargs)
        return result if name == "__getitem__" and not marked[0] else _flag_tensors(result)

    def _check_indexing(self, name, args, target_is_marked):
        """Allow a CPU index, and values from another device only for a slice."""
        indices = [index for index in _list_tensors(args[1]) if index.dim()]
        if not target_is_marked and any(map(is_on_device, indices)):
            raise RuntimeError(f"{name}: a CPU tensor is indexed from the device")
        values = [value for value in _list_tensors(args[2:]) if value.dim()]
        if indices and any(is_on_device(value) != target_is_marked for value in values):
            raise RuntimeError(f"{name} is given tensors on two devices")

    def _move_tensor(self, func, args, kwargs):
        tensor, given = args[0], [*args[1:], *kwargs.values()]
        target = is_on_device(tensor) and func.__name__ == "to"
        dtype = tensor.dtype
        for value in given:
            if isinstance(value, Tensor):
                target, dtype = is_on_device(value), value.dtype
            elif isinstance(value, torch.device | str):
                target = _is_device(value)
            elif isinstance(value, torch.dtype):
                dtype = value
        if target != is_on_device(tensor):
            self.transfers.append(func.__name__)
        result = tensor.to(dtype, copy=target != is_on_device(tensor) or kwargs.get("copy", False))
        return _flag_tensors(result) if target else result


class SynchronizationCounter(TorchDispatchMode):
    """Lists the operators, backward passes included, at which the host would wait for a GPU."""

    # Each returns a host value, or a tensor whose shape depends on the data.
    OPERATORS = frozenset(
        [
            "_local_scalar_dense",
            "equal",
            "nonzero",
            "masked_select",
            "bincount",
            "_unique2",
            "unique_consecutive",
            "_coalesce",
        ]
    )

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        indices = _list_tensors(args[1]) if name in ("index", "index_put", "index_put_") else []
        has_mask = any(index.dtype == torch.bool for index in indices)
        lacks_size = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in self.OPERATORS or has_mask or lacks_size:
            self.operators.append(name)
        return func(*args, **kwargs)
