"""Help for users' own test suites."""

import contextlib
import importlib
import sys
from pathlib import Path

from lazaretto.local import targets
from lazaretto.quarantine.export import Case, rehearsal_of
from lazaretto.quarantine.rehearsal import Replayed
from lazaretto.quarantine.replay import replay

__all__ = ["replay_export"]


def replay_export(folder: str | Path) -> Replayed:
    """Run the unit that `lazaretto quarantine export` wrote into `folder`, on today's code."""
    folder = Path(folder).resolve()
    case = Case.model_validate_json((folder / "case.json").read_bytes())
    home = folder / case.working_folder
    with contextlib.chdir(home if home.is_dir() else "."):
        sys.path.extend({str((folder / case.import_root).resolve()), str(Path.cwd())} - {*sys.path})
        lz = targets.load(case.app)
        importlib.import_module(case.module)
        job = targets.find_job(lz, case.task)
        return replay(rehearsal_of(folder, case, job._definition))
