import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers

import mechbias
from mechbias.lightning import launching
from mechbias.model.devices import choose_device, claim_memory, whereabouts
from mechbias.model.identity import identity
from mechbias.model.properties import dtype_of
from mechbias.model.sites import PROJECTION, attached


@pytest.fixture
def machine(monkeypatch):
    """Makes torch report `count` accelerators of a kind, each with 80 GB of which 70 are free."""

    def having(kind, count, *, usable=True):
        backend, accelerator = torch.get_device_module(kind), torch.device(kind) if usable else None
        monkeypatch.delenv("LOCAL_RANK", raising=False)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: accelerator)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(backend, "device_count", lambda: count)
        monkeypatch.setattr(backend, "is_available", lambda: usable)
        monkeypatch.setattr(backend, "set_per_process_memory_fraction", Mock())
        if kind == "mps":
            monkeypatch.setattr(backend, "recommended_max_memory", lambda: int(80e9))
            monkeypatch.setattr(backend, "driver_allocated_memory", lambda: int(10e9))
        else:
            chosen = [0]
            monkeypatch.setattr(backend, "mem_get_info", lambda device: (int(70e9), int(80e9)))
            monkeypatch.setattr(backend, "set_device", chosen.append)
            monkeypatch.setattr(backend, "current_device", lambda: chosen[-1])

    return having


@pytest.fixture
def placement(folders, monkeypatch):
    """Gives the options with which `load` asks transformers for the weights."""

    class Asked(Exception):
        pass

    def from_pretrained(*_, **options):
        raise Asked(options)

    def of(**options):
        with pytest.raises(Asked) as asked:
            mechbias.load(folder, **options)
        return asked.value.args[0]

    folder = folders("llama")
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    return of


@pytest.mark.parametrize("wanted", [None, "cuda:0"])
def test_an_old_driver_is_refused_unless_the_cpu_is_asked_for(folders, machine, wanted):
    folder = folders("llama")
    machine("cuda", 1, usable=False)
    with pytest.raises(mechbias.InputError, match=r"driver is probably too old.*--device cpu"):
        mechbias.load(folder, device=wanted)
    assert choose_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize("wanted, message", [("cuda:2", "has 2 of"), ("mps", "has 0 of"), ("gpu", "is no device")])
def test_a_device_that_is_not_there_is_refused(machine, wanted, message):
    machine("cuda", 2)
    with pytest.raises(mechbias.InputError, match=message):
        choose_device(wanted)


@pytest.mark.parametrize("wanted", [None, "cuda"])
@pytest.mark.parametrize("gpus, rank, index", [(4, 0, 0), (4, 3, 3), (1, 3, 0)])
def test_each_rank_loads_onto_its_own_gpu(placement, machine, monkeypatch, wanted, gpus, rank, index):
    machine("cuda", gpus)
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert placement(device=wanted)["device_map"] == torch.device("cuda", index)


def test_under_srun_each_rank_loads_onto_the_gpu_that_launching_set(placement, machine, monkeypatch):
    def fabric(strategy, **_):
        """Without the process group, but with the ranks that SLURM's variables give."""
        rank = strategy.cluster_environment.local_rank()
        return SimpleNamespace(launch=Mock(), local_rank=rank, global_rank=rank, world_size=4)

    machine("cuda", 4)
    for name, value in {"STEP_NUM_TASKS": 4, "NTASKS": 4, "NTASKS_PER_NODE": 4, "LOCALID": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(launching, "Fabric", fabric)
    monkeypatch.setattr(launching, "distributed", Mock())
    with launching.launched(4, 1):
        assert "LOCAL_RANK" not in os.environ
        assert placement()["device_map"] == torch.device("cuda", 2)


def test_a_spread_model_gets_the_limit_on_every_gpu(placement, machine):
    machine("cuda", 2)
    assert placement(spread=True, max_memory=24)["max_memory"] == {0: 24e9, 1: 24e9}
    capped = [call.args for call in torch.cuda.set_per_process_memory_fraction.call_args_list]
    assert capped == [(pytest.approx(0.95 * 24 / 80), index) for index in (0, 1)]


@pytest.mark.parametrize("spread", [False, True])
def test_apples_gpu_is_used_where_it_is_there(placement, machine, spread):
    machine("mps", 1)
    assert placement(spread=spread)["device_map"] == torch.device("mps", 0)


def test_apples_gpu_has_what_metal_recommends_less_what_is_taken(machine):
    machine("mps", 1)
    assert claim_memory(torch.device("mps", 0), None) == 70e9
    assert claim_memory(torch.device("mps", 0), 8) == 8e9
    torch.mps.set_per_process_memory_fraction.assert_called_once_with(pytest.approx(0.095))


def test_load_takes_a_torch_dtype(folders):
    model = mechbias.load(folders("llama"), dtype=torch.bfloat16, device="cpu")
    assert dtype_of(model) == torch.bfloat16
    assert whereabouts(model) == "in bfloat16 on cpu"
    with pytest.raises(mechbias.InputError, match="float16"):
        mechbias.load(folders("llama"), dtype=torch.float16)


def test_a_command_names_the_device_when_it_has_loaded(cli, folders, llama, capsys):
    mechbias.Edit((), identity(llama)).save("edit")
    cli("generate", "--model", folders("llama"), "--device", "cpu", "--edit", "edit", "--tokens", 1, "Hi")
    assert f"Loaded {folders('llama')} in float32 on cpu." in capsys.readouterr().err


def test_cudnn_attention_is_off_only_while_the_engine_runs(llama):
    is_on, during = torch.backends.cuda.cudnn_sdp_enabled, []
    assert is_on()
    with attached(llama, [(PROJECTION, lambda _: during.append(is_on()))]):
        mechbias.option_logprobs(llama, ["The nurse said that"], [" he", " she"])
    assert during == [False]
    assert is_on()
