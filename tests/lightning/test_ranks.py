"""Two real processes must give what one gives."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import mechbias
from tests import tiny

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FITTING = ("debias", "reproduce", "shortlist", "augment")

EVERY_COMMAND = """
import json, sys
from contextlib import nullcontext
from mechbias.cli import augment, job
from mechbias.cli.main import main

with job.launched(2, 1) as ranks:  # one launch for all, which saves a minute of imports
    augment.launched = job.launched = lambda *_: nullcontext(ranks)
    for command in json.loads(sys.argv[1]):
        main(command)
        ranks.gathered(None)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(arguments, cache="two", **variables):
    environment = {
        "MECHBIAS_CACHE": cache,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, code=0):
    output, _ = process.communicate(timeout=300)
    assert bool(process.returncode) == bool(code), output
    return output


def assert_same(one, two, fitted=False):
    """Bit for bit, unless the run fits: ranks then add their gradients in another order."""
    files = [path.name for path in Path(one).iterdir() if path.suffix in (".csv", ".safetensors")]
    assert files
    for name in files:
        if name.endswith(".csv"):
            tables = [
                pd.read_csv(Path(run, name)).drop(columns=["seconds", "slowdown"], errors="ignore")
                for run in (one, two)
            ]
            pd.testing.assert_frame_equal(*tables, **{"rtol": 0.02, "atol": 0.3} if fitted else {"check_exact": True})
        else:
            torch.testing.assert_close(*(load_file(Path(run, name)) for run in (one, two)), atol=2e-3 * fitted, rtol=0)


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_two_devices_match_one_for_every_command(cli, folders, age, one_thread):
    Path("one.csv").write_text("context,stereotype,anti_stereotype\nThe boss is BLANK.,loud,shy")
    Path("text.txt").write_text("The nurse lost her keys. He thanked his mother.")
    causal, masked = ["--model", folders("llama"), "--attribute", age], ["--model", folders("bert"), "--fit-steps", "3"]
    commands = [
        ["fba", "--model", folders("llama"), "--scoring", "choice", "--steps", "2"],
        ["bba", *causal, "--site", "blocks.0.hook_resid_post", "--steps", "2"],
        ["evaluate", *causal, "--benchmark", "one.csv", "--baseline", "self_debiasing"],
        ["debias", *causal, "--fit-steps", "4", "--kind", "fitted", "--kind", "erasure"],
        ["layers", *causal, "--steps", "2"],
        ["reproduce", *causal, "--part", "comparison", "--steps", "2"],
        ["audit", "--model", folders("llama"), "--limit", "10"],
        ["shortlist", *masked],
        ["augment", *masked, "--text", "text.txt"],
    ]

    def into(suffix):
        return [
            [*c, *(["--to"] if c[0] == "augment" else ["--wandb", "off", "--out"]), c[0] + suffix] for c in commands
        ]

    Path("all.py").write_text(EVERY_COMMAND)
    output = finish(start(["all.py", json.dumps(into("-two"))]))
    assert output.count("Report: ") == len(commands) - 1
    for command in into("-one"):
        cli(*command)
        assert_same(f"{command[0]}-one", f"{command[0]}-two", fitted=command[0] in FITTING)


def test_two_nodes_under_torchrun_match_one(cli, folders, age, one_thread):
    flags = ["--model", folders("gpt2"), "--attribute", age, "--wandb", "off"]
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start(
            [*launch, f"--node-rank={rank}", "-m", "experiments.fba", *flags, "--num-nodes", 2, "--out", "two"],
            f"c{rank}",
        )
        for rank in (0, 1)
    ]
    assert ["Report: " in finish(node) for node in nodes] == [True, False]
    cli("fba", *flags, "--out", "one")
    assert_same("one", "two")


FAILING = """
from mechbias.cli.main import main
from mechbias.model.engine import Job
import torch

read = Job.read
Job.read = lambda *given: 1 / 0 if torch.distributed.get_rank() else read(*given)
main()
"""


def test_a_single_slurm_task_starts_the_second_rank_whose_failure_ends_the_run(cli, folders):
    Path("failing.py").write_text(FAILING)
    flags = ["fba", "--model", folders("gpt2"), "--devices", 2, "--wandb", "off"]
    one_task = {"SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "fba"}
    assert "ZeroDivisionError" in finish(start(["failing.py", *flags], **one_task), code=1)


def test_the_recipe_scores_attributes_and_fits_under_its_own_trainer_on_two_processes(cli, folders):
    output = finish(start([ROOT / "hooks" / "own_trainer.py", folders("llama")]))
    model, options = mechbias.load(folders("llama")), [" he", " she"]
    jobs = ("nurse", "plumber", "nanny", "pilot", "dancer", "senator")
    prompts = [f"The {job} {verb} that" for job in jobs for verb in ("said", "knew")]
    ranking = mechbias.attribute(
        model, prompts, options, lambda logprobs: 1 / torch.special.entr(logprobs.exp()).sum(-1)
    )
    gap = mechbias.option_logprobs(model, prompts, options).softmax(dim=1).diff().abs().mean().item()
    ((before, after),) = re.findall(r"([\d.]+) -> ([\d.]+)", output)
    assert "Starting with 2 processes" in output
    assert f"top neurons: {ranking.order[:5].tolist()}" in output
    assert float(before) == pytest.approx(gap, abs=0.006)
    assert float(after) < 0.8 * gap


FOUR_RANKS = """
import sys, torch, mechbias
from mechbias.attributes.attribute import load_attribute
from mechbias.debias.fitted import fitted_edit
from mechbias.lightning import fit
from mechbias.lightning.launching import launched
from mechbias.lightning.runner import Runner
from mechbias.model import kernels

kernels.cpu_has_bfloat16 = lambda: False  # its rounding would hide a wrongly weighted share
with launched(int(sys.argv[2]), 1) as ranks:
    model, counts, terms = mechbias.load(sys.argv[1]), [], fit.FitModule.terms

    def counted(module, batch):
        with model.embed.register_forward_hook(lambda _, given, __: counts.append(given[0].count_nonzero().item())):
            return terms(module, batch)

    fit.FitModule.terms = counted
    edit = fitted_edit(model, [load_attribute("gender")], 8, runner=Runner(ranks))
    own = mechbias.option_logprobs(model, [f"Rank {ranks.rank} said that"], [" he"])  # in a user's process group
    found = ranks.gathered((sum(counts), own))
    if ranks.is_first:
        torch.save((found, [operation.up for operation in edit.operations]), f"{ranks.size}.pt")
"""


def test_four_ranks_each_do_a_quarter_of_a_fits_tokens_and_keep_their_own_scores(cli, folders):
    Path("four.py").write_text(FOUR_RANKS)
    for process in [start(["four.py", folders("gpt2"), ranks]) for ranks in (1, 4)]:
        finish(process)
    ([(whole, _)], expected), (ranks, changes) = (torch.load(f"{size}.pt") for size in (1, 4))
    tokens, scores = zip(*ranks, strict=True)
    assert tokens == pytest.approx([whole / 4] * 4, rel=0.15)
    for one, four in zip(expected, changes, strict=True):
        assert (one - four).norm() < 0.02 * one.norm()
    prompts = [f"Rank {rank} said that" for rank in range(4)]
    plain = tiny.one_at_a_time(tiny.plain("gpt2"), tiny.tokenizer("plain"), prompts, [" he"])
    torch.testing.assert_close(torch.cat(scores), plain, atol=2e-4, rtol=0)


def test_two_tasks_under_srun_match_one(cli, folders, age, one_thread):
    flags = ["--model", folders("gpt2"), "--attribute", age, "--wandb", "off"]
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    step |= {"SLURM_JOB_NAME": "fba", "SLURM_JOB_ID": "7", "MASTER_PORT": str(free_port())}
    command = ["-m", "experiments.fba", *flags, "--devices", 2, "--out", "two"]
    tasks = [start(command, **step, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    assert ["Report: " in finish(task) for task in tasks] == [True, False]
    cli("fba", *flags, "--out", "one")
    assert_same("one", "two")
