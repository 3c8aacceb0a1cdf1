import pytest

from mechbias import InputError
from mechbias.lightning.launching import cluster_environment


def srun(tasks, per_node=None):
    step = {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_TASKS": tasks}
    return step | ({"SLURM_NTASKS_PER_NODE": per_node} if per_node else {})


@pytest.mark.parametrize(
    "variables, devices, nodes, message",
    [
        (srun(2, 2), 1, 1, "srun started 2 tasks"),
        (srun(2, 2), 4, 1, "srun --nodes=1 --ntasks-per-node=4"),
        (srun(4, 4), 2, 2, "srun --nodes=2 --ntasks-per-node=2"),
        (srun(2), 2, 1, "--ntasks-per-node=2"),
        (srun(1), 2, 2, "needs a launcher"),
        ({"SLURM_NTASKS": 4, "SLURM_NTASKS_PER_NODE": 2}, 2, 2, "needs a launcher"),  # sbatch without srun
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}, 4, 1, "torchrun started 2"),
    ],
)
def test_a_layout_that_would_hang_or_lose_ranks_is_refused(monkeypatch, variables, devices, nodes, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InputError, match=message):
        cluster_environment(devices, nodes)


def test_a_batch_script_without_srun_starts_its_own_processes(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert not cluster_environment(2, 1).creates_processes_externally
