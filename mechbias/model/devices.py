"""Choosing the device for a model, and saying which it is."""

import os

import torch

from mechbias.errors import InputError
from mechbias.model.properties import Model, dtype_of, module_of


def choose_device(wanted: str | torch.device | None) -> torch.device:
    """The wanted device, or else this process's GPU, with its index.

    transformers copies weights in worker threads, where a device without an index means GPU 0.
    """
    if wanted is None and torch.cuda.device_count() and not torch.cuda.is_available():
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
    count = torch.get_device_module(device).device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise InputError(f"There is no device '{wanted}': this machine has {count} of that kind.")
    if device.index is not None:
        return device
    # A process that a Trainer or torchrun started loads its model before anything has set its GPU.
    if "LOCAL_RANK" in os.environ:
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % count)
    return torch.device(device.type, torch.cuda.current_device() if device.type == "cuda" else 0)


def whereabouts(model: Model) -> str:
    """Such as `in bfloat16 on cuda:0 (NVIDIA H100)`."""
    devices = dict.fromkeys(weight.device for weight in module_of(model).parameters())
    names = [f"{each} ({torch.cuda.get_device_name(each)})" if each.type == "cuda" else str(each) for each in devices]
    return f"in {str(dtype_of(model)).removeprefix('torch.')} on {', '.join(names)}"
