"""The commands' Trainer: it runs where the model already is, leaves it there, and writes and prints nothing."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from mechbias.lightning.ranks import Ranks


class AnyDevice(CPUAccelerator):
    """Sets nothing up, since the model is loaded. CUDA's accelerator would empty the allocator before every loop."""

    def setup_device(self, device: torch.device) -> None:
        """Any device will do."""


class InPlace(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning would move the module and its optimiser to the CPU."""


class InPlaceDDP(DDPStrategy):
    """DDP in the process group that the job has already started."""

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        super().__init__(AnyDevice(), cluster_environment=_Joined(ranks), process_group_backend="gloo")
        self.device = device

    @property
    def root_device(self) -> torch.device:
        return self.device

    def determine_ddp_device_ids(self) -> None:
        """DDP then leaves inputs where they are, and Lightning opens no CUDA stream of its own."""

    def teardown(self) -> None:
        """Lightning would move the module and its optimiser to the CPU."""


class _Joined(LightningEnvironment):
    """Each rank has chosen its device, so to Lightning it is a node with that one device."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def node_rank(self) -> int:
        return self.ranks.rank

    def local_rank(self) -> int:
        return 0


class _OwnSignals(lightning.Callback):
    """Takes back the signals that a Trainer claims. Its prediction loop would ignore SIGTERM altogether."""

    def __init__(self) -> None:
        self.handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore(self, *_: Any, **__: Any) -> None:
        for number, handler in self.handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)

    on_predict_start = on_train_start = restore


@contextmanager
def quiet_trainer(
    device: torch.device,
    ranks: Ranks,
    callbacks: Sequence[lightning.Callback],
    logger: Logger | None = None,
    **options: Any,
) -> Iterator[lightning.Trainer]:
    signals = _OwnSignals()
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module="lightning")
        for chatter in map(logging.getLogger, ("lightning.pytorch.utilities.rank_zero", "lightning.pytorch")):
            stack.callback(chatter.setLevel, chatter.level)
            chatter.setLevel(logging.ERROR)
        trainer = lightning.Trainer(
            strategy=InPlaceDDP(device, ranks) if ranks.size > 1 else InPlace(device, AnyDevice()),
            plugins=None if ranks.size > 1 else [LightningEnvironment()],  # or it would act on SLURM's variables
            devices=1,
            num_nodes=ranks.size,
            callbacks=[signals, *callbacks],
            logger=logger or False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            inference_mode=False,
            **options,
        )
        try:
            yield trainer
        except SystemExit:
            signals.restore()
            if trainer.interrupted:  # Lightning turns Ctrl-C into an exit, which would end a notebook's kernel
                raise KeyboardInterrupt from None
            raise
