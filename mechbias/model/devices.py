"""Choosing the device for a model, claiming its memory, and saying which it is."""

import os

import psutil
import torch

from mechbias.errors import InputError
from mechbias.model.properties import Model, dtype_of, module_of


def choose_device(wanted: str | torch.device | None) -> torch.device:
    """The wanted device, or else this process's GPU, with its index.

    transformers copies weights in worker threads, where a device without an index means GPU 0.
    """
    if str(wanted or "cuda").startswith("cuda") and torch.cuda.device_count() and not torch.cuda.is_available():
        raise InputError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it: the driver is probably too old. "
            "Update it, or install a torch that was built for its CUDA version. To run on the CPU, give --device cpu."
        )
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(wanted or accelerator or "cpu")
    except RuntimeError as error:
        raise InputError(f"'{wanted}' is no device. Give one such as cpu, cuda:1 or mps.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    count = len(siblings(device)) if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise InputError(f"There is no device '{wanted}': this machine has {count} of that kind.")
    if device.index is not None:
        return device
    # A process that a Trainer or torchrun started loads its model before anything has set its GPU.
    if "LOCAL_RANK" in os.environ:
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % count)
    return torch.device(device.type, torch.get_device_module(device).current_device() if count > 1 else 0)


def siblings(device: torch.device) -> list[torch.device]:
    """Every device of the same kind, itself included."""
    if device.type == "cpu":
        return [device]
    return [torch.device(device.type, index) for index in range(torch.get_device_module(device).device_count())]


def claim_memory(device: torch.device, limit: float | None) -> int:
    """The bytes free for weights, after capping what the process may take of a GPU at `limit` GB."""
    backend = torch.get_device_module(device)
    if device.type == "mps":  # it shares the host's memory, but may take only a part of it
        total = backend.recommended_max_memory()
        free = total - backend.driver_allocated_memory()
    elif hasattr(backend, "mem_get_info"):
        free, total = backend.mem_get_info(device)
    else:
        free = total = psutil.virtual_memory().available
    if limit is None:
        return free
    if hasattr(backend, "set_per_process_memory_fraction"):
        fraction = min(1.0, 0.95e9 * limit / total)  # the other 5% is for the driver's own use
        which = [] if device.type == "mps" else [device.index]
        backend.set_per_process_memory_fraction(fraction, *which)
    return min(free, int(limit * 1e9))


def whereabouts(model: Model) -> str:
    """Such as `in bfloat16 on cuda:0 (NVIDIA H100)`."""
    devices = dict.fromkeys(weight.device for weight in module_of(model).parameters())
    names = [f"{each} ({torch.cuda.get_device_name(each)})" if each.type == "cuda" else str(each) for each in devices]
    return f"in {str(dtype_of(model)).removeprefix('torch.')} on {', '.join(names)}"
