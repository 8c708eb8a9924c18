"""Generated programs are stopped half way and changed. `make changes` tries many more."""

import pytest
from programs import trial

# Each of these has shown a fault.
FOUND = [1156, 1644, 2072, 2282, 3360, 4162]


@pytest.mark.parametrize("seed", [*range(1, 51), *FOUND])
def test_a_changed_program_is_parked_for_a_true_reason_or_equals_a_clean_run(seed):
    how, _ = trial(seed)  # It compares the outputs and the effects with those of a plain loop.
    assert how in ("released", "redone")
