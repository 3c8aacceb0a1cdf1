"""Two real processes must give what one gives."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

EVERY_COMMAND = """
import json, sys
from contextlib import nullcontext
from mechbias.cli.main import main
from mechbias.lightning import ranks as cluster

with cluster.launched(2, 1):  # one launch for all, which saves a minute of imports
    cluster.launched = lambda *_: nullcontext()
    for command in json.loads(sys.argv[1]):
        main(command)
        cluster.gathered(None)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(arguments, cache="two"):
    environment = {
        "MECHBIAS_CACHE": cache,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, code=0):
    output, _ = process.communicate(timeout=300)
    assert bool(process.returncode) == bool(code), output
    return output


def assert_same(one, two):
    files = [path.name for path in Path(one).iterdir() if path.suffix in (".csv", ".safetensors")]
    assert files
    for name in files:
        if name.endswith(".csv"):
            tables = [
                pd.read_csv(Path(run, name)).drop(columns=["seconds", "slowdown"], errors="ignore")
                for run in (one, two)
            ]
            pd.testing.assert_frame_equal(*tables, check_exact=True)
        else:
            torch.testing.assert_close(*(load_file(Path(run, name)) for run in (one, two)), atol=0, rtol=0)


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
        assert_same(f"{command[0]}-one", f"{command[0]}-two")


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
from mechbias.lightning import ranks as cluster

read = Job.read
Job.read = lambda *given: 1 / 0 if cluster.rank() else read(*given)
main()
"""


def test_a_failed_rank_ends_the_run_with_its_error(cli, folders):
    Path("failing.py").write_text(FAILING)
    flags = ["fba", "--model", folders("gpt2"), "--devices", 2, "--wandb", "off"]
    assert "ZeroDivisionError" in finish(start(["failing.py", *flags]), code=1)
