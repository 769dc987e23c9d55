"""A second device for machines without a GPU. It computes on the CPU, and rejects mixed devices as CUDA does.

Registering it changes PyTorch for the whole process.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE = "simulated"

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKey.CPU
# These only change a tensor's metadata, so their CPU kernels work on any device.
_VIEW_OPERATORS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_COPY_OPERATORS = (aten.copy_, aten._to_copy)
_INDEX_OPERATORS = (aten.index, aten.index_put_, aten._index_put_impl_)
# These have a generic kernel that would call the backend in ways that Python cannot serve.
_OTHER_OPERATORS = ("copy_", "_to_copy", "convolution")
_libraries = []


def register_simulated_device():
    _setup_privateuseone_for_python_backend(DEVICE)
    # Otherwise `Module.to` would create new parameters on this device, and so untie shared ones.
    torch.__future__.set_swap_module_params_on_conversion(True)
    # The device draws from the CPU's global generator.
    module = getattr(torch, DEVICE)
    module.get_rng_state = lambda device: torch.get_rng_state()
    module.set_rng_state = lambda state, device: torch.set_rng_state(state)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, qualified_name = name.partition("::")
        if namespace != "aten":
            continue
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        packet_name, _, overload = qualified_name.partition(".")
        if has_kernel("CompositeImplicitAutograd") or not (has_kernel("CPU") or packet_name in _OTHER_OPERATORS):
            continue
        operator = getattr(getattr(aten, packet_name), overload or "default")
        is_view = packet_name in _VIEW_OPERATORS
        kernel = partial(operator._op_dk, _CPU_KEY) if is_view else partial(_run_on_cpu, operator)
        library.impl(qualified_name, kernel, "PrivateUse1")


def _map_nested(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map_nested(function, item) for item in value)
    return function(value)


def _is_simulated(value):
    return isinstance(value, Tensor) and not value.is_cpu


def _view_on_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.UntypedStorage):
        return getattr(value, "memory", value)
    if not _is_simulated(value):
        return value
    layout = (value.storage_offset(), value.shape, value.stride())
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(value.untyped_storage().memory, *layout)


def _view_on_device(tensor, output=None):
    """Return a simulated tensor that shares the memory of the CPU's `tensor`."""
    memory = tensor.untyped_storage()
    device = torch.device(DEVICE, 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.memory = memory
    output = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if output is None else output
    set_storage = aten.set_.source_Storage_storage_offset
    set_storage._op_dk(_CPU_KEY, output, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return output


def _run_on_cpu(operator, *args, **kwargs):
    originals = {}

    def convert_argument(value):
        converted = _view_on_cpu(value)
        if isinstance(value, Tensor):
            originals[id(converted)] = (value, converted)
        return converted

    def convert_result(value):
        if id(value) not in originals:
            return _view_on_device(value) if isinstance(value, Tensor) else value
        original, _ = originals[id(value)]
        is_resized = original.shape != value.shape or original.data_ptr() != value.data_ptr()
        return _view_on_device(value, original) if is_resized and _is_simulated(original) else original

    with torch._C.DisableTorchFunction():
        _require_one_device(operator, args, kwargs)
        cpu_args = _map_nested(convert_argument, args)
        cpu_kwargs = {name: _map_nested(convert_argument, value) for name, value in kwargs.items()}
        # A scalar operand arrives as a number, which only the operator's other overloads may accept.
        has_number = operator._overloadname == "Tensor" and not all(isinstance(item, Tensor) for item in args[:2])
        result = (operator.overloadpacket if has_number else operator)(*cpu_args, **cpu_kwargs)
        return result if kwargs.get("device") == torch.device("cpu") else _map_nested(convert_result, result)


def _require_one_device(operator, args, kwargs):
    packet = operator.overloadpacket
    if packet in _COPY_OPERATORS:
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a {DEVICE} generator, but {operator} got one for the cpu.")
    # A tensor on the device may have indices on the host, and any operation may take a scalar from the host.
    operands = []
    _map_nested(operands.append, (args[0], *args[2:]) if packet in _INDEX_OPERATORS else (*args, *kwargs.values()))
    if any(isinstance(item, Tensor) and item.is_cpu and item.ndim for item in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {DEVICE} and cpu.")
