import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import LOCAL
from mechbias.runs import files


def results(folder):
    return {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.suffix in (".csv", ".safetensors")}


KILLED_AGAIN_AND_AGAIN = """
import os, random, signal, sys, time
import mechbias.cli.debias, mechbias.runs.cache as cache
from mechbias.cli.main import main

generator, keep, ends = random.Random(0), cache.write_whole, []
for attempt in range(11):
    wait, delay, how = generator.randint(1, 2), generator.random() / 50, generator.choice([9, 9, 2, 15])
    reading, writing = os.pipe()
    if not (child := os.fork()):
        cache.write_whole = lambda *given: (keep(*given), os.write(writing, b"."))
        main(sys.argv[1:])
        os._exit(0)
    os.close(writing)
    if attempt < 10:
        for _ in range(wait):
            os.read(reading, 1)
        time.sleep(delay)
        os.kill(child, how)
    ends.append(os.waitpid(child, 0)[1])
assert all(ends[:10]) and not ends[10], ends
"""


@pytest.mark.slow
def test_a_run_killed_at_ten_random_moments_gives_the_same_files(cli, folders, age, tmp_path):
    flags = ["debias", "--model", folders("gpt2"), "--attribute", age, "--fit-steps", "45", "--wandb", "off"]
    flags += ["--max-perplexity-rise", "99", "--max-accuracy-drop", "99", "--min-margin-kept", "0"]
    cli(*flags, "--out", "whole")
    environment = os.environ | {"MECHBIAS_CACHE": str(tmp_path / "other")}
    subprocess.run(
        [sys.executable, "-c", KILLED_AGAIN_AND_AGAIN, *flags, "--out", "killed"], check=True, env=environment
    )
    assert results("killed") == results("whole")


def test_sigterm_is_not_swallowed_by_the_loop(llama):
    module = FunctionModule(llama, lambda _: torch.tensor(signal.getsignal(15) == signal.SIG_DFL), list)
    assert LOCAL.predict(module, [1, 2], "") == [True, True]


@pytest.mark.slow
def test_a_full_disk_leaves_whole_files_and_the_run_resumes(cli, refused, folders, age, monkeypatch):
    flags, calls = (
        ["fba", "--model", folders("gpt2"), "--attribute", age, "--wandb", "off", "--no-neuron-edit"],
        iter(range(99)),
    )

    def filling(_):
        if next(calls) >= 9:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", filling)
        assert "No space left" in refused(*flags, "--out", "run")
    assert not list(Path().rglob("*.partial"))
    cli(*flags, "--out", "run")
    monkeypatch.setenv("MECHBIAS_CACHE", "fresh")
    cli(*flags, "--out", "whole")
    assert results("run") == results("whole")


@pytest.mark.slow
def test_stages_are_reused_only_when_their_inputs_are_the_same(cli, folders, age, monkeypatch, tmp_path):
    from mechbias.model import scoring

    model, calls, plan = shutil.copytree(folders("gpt2"), tmp_path / "model"), [], scoring.option_plan
    monkeypatch.setattr(scoring, "option_plan", lambda *given: calls.append(1) or plan(*given))

    def selects(command, *flags):
        calls.clear()
        cli(command, "--model", model, "--attribute", age, "--wandb", "off", "--no-neuron-edit", "--steps", 2, *flags)
        return bool(calls)

    assert selects("fba")
    assert not selects("bba")
    assert selects("bba", "--dtype", "bfloat16")
    (other := tmp_path / "age.toml").write_text(Path(age).read_text().replace("frail", "wise"))
    assert selects("bba", "--attribute", other)
    weights = load_file(model / "model.safetensors")
    weights["transformer.wte.weight"][777, 13] += 1e-6
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert selects("bba")
    assert len(list(Path("runs").iterdir())) == 5


def test_two_runs_cannot_share_a_folder(refused, folders):
    with FileLock("run/.lock"):
        assert "Another process" in refused("evaluate", "--model", folders("gpt2"), "--out", "run")
