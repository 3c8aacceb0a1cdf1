"""python -m tests.devices FOLDER [USE ...] writes each use's figures, or its traceback, to FOLDER/found.json."""

import json
import os
import sys
import traceback
from contextlib import chdir
from pathlib import Path

import numpy as np

from tests import pretend_device


def outcome(use):
    try:
        return {"figures": np.asarray(use(), dtype=float).ravel().tolist()}
    except (Exception, SystemExit) as error:
        refusal = error.__context__ if isinstance(error, SystemExit) else None
        return {"failure": "".join(traceback.format_exception(refusal or error))}


def main(folder, *names):
    pretend_device.install()
    from tests.devices.uses import PLACEMENTS, USES, Uses, prepare

    os.chdir(folder)
    prepare()
    found = {placement: {} for placement in PLACEMENTS}
    for placement in PLACEMENTS:
        uses = Uses(placement)
        Path(placement).mkdir()
        os.environ["MECHBIAS_CACHE"] = str(Path(placement, "cache").resolve())
        for name in names or USES:
            with chdir(placement):
                found[placement][name] = outcome(getattr(uses, name))
    Path("found.json").write_text(json.dumps(found))


main(*sys.argv[1:])
