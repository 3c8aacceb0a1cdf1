import json
import subprocess
import sys
from pathlib import Path

import pytest

from mechbias.cli.main import COMMANDS
from tests.devices.uses import USES

TRAINED = {"fit_module", "evaluate", "augment", "shortlist"}
"""Adam makes a whole step of a gradient that is mere rounding, so these agree less closely."""
SAMPLED = {"fba", "fba_on_prompts"}
"""So do these: neurons are priced on sampled tokens, and rounding can change one of those."""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    subprocess.run([sys.executable, "-m", "tests.devices", folder], cwd=Path(__file__).parents[2], check=True)
    return json.loads((folder / "found.json").read_text())


def test_no_command_is_left_out():
    assert {kind.command for kind in COMMANDS} <= set(USES)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["one", "spread"])
@pytest.mark.parametrize("use", USES)
def test_it_gives_the_cpus_figures(found, use, placement):
    expected, outcome = found["cpu"][use], found[placement][use]
    if failure := expected.get("failure") or outcome.get("failure"):
        pytest.fail(failure, pytrace=False)
    tolerance = 2e-2 if use in TRAINED | SAMPLED else 1e-3
    assert outcome["figures"] == pytest.approx(expected["figures"], rel=tolerance, abs=tolerance, nan_ok=True)
