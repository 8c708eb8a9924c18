"""A container's memory limit, with a real cgroup where the tests may make one."""

import os
import uuid
from pathlib import Path

import pytest
from faults import fault, fill_page_cache, hog_memory, hold
from servers import wait_for
from shop import expected

from lazaretto.evidence.processes import limiting_group

MIB = 2**20
V2 = {"memory.stat": "anon 60\nfile 900\nshmem 5", "memory.max": "1000"}
V1 = {
    "memory.stat": "total_cache 900\ntotal_rss 60\ntotal_shmem 5",
    "memory.limit_in_bytes": "1000",
}


@pytest.mark.parametrize(
    ("line", "groups"),
    [
        ("0::/", {"": V2}),
        ("0::/pod/app", {"pod": V2, "pod/app": {"memory.stat": "anon 1", "memory.max": "max"}}),
        ("4:memory:/docker/a\n0::/", {"memory": V1}),
        ("4:memory:/a", {"memory/a": V1, "memory": {"memory.limit_in_bytes": str(2**63 - 4096)}}),
    ],
)
def test_the_limit_and_what_counts_towards_it_in_either_kind_of_cgroup(tmp_path, line, groups):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line)
    assert limiting_group(tmp_path) is None
    for name, files in groups.items():
        (folder := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / file).write_text(text)
    group = limiting_group(tmp_path)
    assert (group.in_use(), group.limit()) == (65, 1000)


@pytest.fixture
def container(cluster):
    """A cgroup of 700 MiB inside our own. Only version 1 lets a group with processes have one."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = next((line.split(":", 2)[2] for line in lines if ":memory:" in line), None)
    if not own or not os.access(f"/sys/fs/cgroup/memory{own}", os.W_OK):
        pytest.skip("no cgroup can be made here")
    folder = Path(f"/sys/fs/cgroup/memory{own}") / f"test-{uuid.uuid4().hex}"
    folder.mkdir()
    (folder / "memory.limit_in_bytes").write_text(str(700 * MIB))
    yield folder
    for worker in cluster.workers:
        worker.kill()
    wait_for(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


@pytest.mark.long
def test_the_largest_unit_is_stopped_and_escalated_before_the_kernel_kills(cluster, container):
    cluster.given["memory_guard"] = "85%"
    worker = cluster.start_worker(slots=2)
    (container / "cgroup.procs").write_text(str(worker.process.pid))  # long before it forks
    beside = cluster.start(3, {1: fault(fill_page_cache, mib=900), 2: fault(hold)}, max_attempts=1)
    cluster.wait_for_unit(2, beside)

    job = cluster.shop.escalating.delay(3, {2: fault(hog_memory)})
    [failure] = wait_for(lambda: cluster.records(job, "failure"))
    assert (failure["cause"], failure["place"]["unit"]) == ("out_of_memory", 2)
    assert "in hog_memory" in failure["evidence"]["stack"]
    assert "of 700 MiB" in failure["evidence"]["detail"]
    assert "oom_kill 0" in (container / "memory.oom_control").read_text()
    cluster.set("go")
    assert beside.get(60) == expected(3)
    cluster.set("fixed")
    cluster.start_worker("-Q", "large")
    assert job.get(60) == expected(3)
    assert cluster.lz.jobs.show(job.id).worker == "worker2@test"
