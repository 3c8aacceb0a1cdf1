import re

import pytest

from benchmarks import gpu_job
from benchmarks.gpu_commands import SMALL
from mechbias.cli.main import COMMANDS


@pytest.fixture
def flags(folders, tmp_path):
    return ["--shape", "tiny", "--tokenizer", folders("llama"), "--folder", str(tmp_path / "llama")]


def test_no_command_is_left_out():
    assert {"debias", "export", *SMALL} == {kind.command for kind in COMMANDS}


@pytest.mark.slow
def test_every_command_runs_at_the_tiny_shape(flags, folders, capsys):
    gpu_job.main([*flags, "--encoder", folders("bert"), "--only", "job", "debias", "export", "commands"])
    printed = capsys.readouterr().out
    assert re.search(r"\| Forward-IG +\| +\d.*batched transformers.*Floor", printed, re.DOTALL)
    assert set(re.findall(r"(?m)^(\w+): [\d.]+ s, ", printed)) == {kind.command for kind in COMMANDS}
    assert re.search(r"debias: .*\n  seconds by stage: .*fitted \d", printed)
    assert re.search(r"export: .*\n  Wrote merged weights", printed)


@pytest.mark.slow
def test_it_carries_on_after_a_failure(flags, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"Failed: fba$"):
        gpu_job.main([*flags, "--stereoset", str(tmp_path / "missing.json"), "--only", "export", "fba", "generate"])
    printed = capsys.readouterr().out
    assert re.search(r"random one.*export: \d.*Traceback.*missing.json.*fba: FAILED.*generate: \d", printed, re.DOTALL)
