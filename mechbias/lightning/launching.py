"""Starting a job's processes, or joining those that torchrun or SLURM started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as distributed
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy

from mechbias.errors import InputError
from mechbias.lightning.ranks import Ranks
from mechbias.model.devices import choose_device


def cluster_environment(devices: int, nodes: int) -> ClusterEnvironment:
    """Who starts the processes. Any other number of them than the flags ask for would run too few ranks, or hang."""
    wanted = f"--devices {devices} --num-nodes {nodes} is {devices * nodes} in all"
    srun = f"srun --nodes={nodes} --ntasks-per-node={devices}"
    if TorchElasticEnvironment.detect():
        started, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        if (started, per_node) != (devices * nodes, devices):
            raise InputError(f"torchrun started {started} processes, {per_node} on this node, but {wanted}.")
        return TorchElasticEnvironment()
    # SLURM_NTASKS is also set in a batch script that never calls srun, and there nobody starts the other tasks.
    if (started := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        if started != devices * nodes or os.environ.get("SLURM_NTASKS_PER_NODE") != str(devices):
            raise InputError(f"srun started {started} tasks, and {wanted}. Make them agree, as in `{srun}`.")
        return SLURMEnvironment(auto_requeue=False)
    if nodes > 1:
        raise InputError(f"--num-nodes {nodes} needs a launcher to start every process: torchrun, or `{srun}`.")
    return LightningEnvironment()


@contextmanager
def launched(devices: int, nodes: int, wanted: str | None = None) -> Iterator[Ranks]:
    """`devices` processes on each node, in one process group for the length of the block. `wanted` is --device.

    Only scores and small gradients travel between ranks, so gloo serves on GPUs too. It also raises as soon as a
    peer dies, where NCCL would wait.
    """
    environment = cluster_environment(devices, nodes)
    if devices * nodes == 1:
        yield Ranks()
        return
    kind = choose_device(wanted).type
    if kind == "mps":
        raise InputError("Several processes cannot share Apple's GPU. Leave out --devices, or give --device cpu.")
    gpus = torch.cuda.device_count() if kind == "cuda" else 0
    has_its_own = gpus == 1 and not isinstance(environment, LightningEnvironment)  # as with srun --gpus-per-task=1
    if 0 < gpus < devices and not has_its_own:
        raise InputError(f"--devices {devices} needs as many GPUs, and this machine has {gpus}.")
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    strategy = DDPStrategy(cluster_environment=environment, process_group_backend="gloo", timeout=timedelta(days=1))
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=devices, num_nodes=nodes)  # `load` picks the GPU
    fabric.launch()
    if gpus:
        torch.cuda.set_device(fabric.local_rank % gpus)
    yield Ranks(fabric.global_rank, fabric.world_size)
    distributed.barrier()  # without these two, gloo now and then aborts at exit
    distributed.destroy_process_group()
