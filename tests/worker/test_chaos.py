"""A short run of `make chaos`."""

import pytest
from chaos import Chaos


@pytest.mark.long
def test_a_short_chaos_run(cluster, proxy):
    chaos = Chaos(cluster, proxy, seed=3)
    chaos.run(8)
    assert chaos.violations() == []
    assert len(chaos.jobs) >= 8
