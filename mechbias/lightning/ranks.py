"""Several processes that run the same job and share out its chunks. Rank 0 alone prints and writes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as distributed

from mechbias.errors import InputError

Value = TypeVar("Value")


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def gathered(value: Value) -> list[Value]:
    """Every rank's value, in the order of ranks."""
    values = [value] * size()
    if size() > 1:
        distributed.all_gather_object(values, value)
    return values


@contextmanager
def launched(devices: int, nodes: int) -> Iterator[None]:
    """Start `devices` processes on each node, or join those that torchrun or SLURM started.

    Only scores and small gradients travel between ranks, so gloo serves on GPUs too. It also raises as soon as a
    peer dies, where NCCL would wait.
    """
    if devices * nodes == 1:
        yield
        return
    if 0 < torch.cuda.device_count() < devices:
        raise InputError(f"--devices {devices} needs as many GPUs, and this machine has {torch.cuda.device_count()}.")
    from lightning.fabric import Fabric  # a second that reading a run folder never needs
    from lightning.fabric.strategies import DDPStrategy

    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    strategy = DDPStrategy(process_group_backend="gloo", timeout=timedelta(days=1))
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    Fabric(accelerator=accelerator, strategy=strategy, devices=devices, num_nodes=nodes).launch()
    yield
    distributed.barrier()  # without these two, gloo now and then aborts at exit
    distributed.destroy_process_group()
