"""A process that shares its host with others, and threads that share a process."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from cases import case

import jaxmc
from jaxmc._host import limits

STORED = Path(__file__).parent / "stored"


def at_once(function, arguments):
    barrier = threading.Barrier(len(arguments))

    def call(argument):
        barrier.wait()
        return function(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(call, arguments))


def test_two_threads_that_save_to_one_path_leave_one_whole_file(tmp_path):
    models = [jaxmc.load(STORED / x / "model.jaxmc") for x in ("model2", "model3")]
    for _ in range(20):
        at_once(lambda model: model.save(tmp_path / "m"), models)
        shape = jaxmc.load(tmp_path / "m").report.shape
        assert shape in [model.report.shape for model in models]
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_threads_that_complete_tables_leave_blas_its_threads():
    cases = [case(shape, share=0.8) for shape in [(20, 4), (60, 6), (120, 8)]]
    tables = [np.where(c.mask, c.data, np.nan) for c in cases]
    jaxmc.complete(tables[0])  # which loads every BLAS that it uses
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        for _ in range(3):
            at_once(jaxmc.complete, tables)
            assert threadpoolctl.threadpool_info() == before


GROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/pod/job\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/pod/memory.max": "1048576\n",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/job/memory.max": "max\n",
    },
    "version 1": {
        "proc/self/cgroup": "5:memory:/job\n3:cpu,cpuacct:/job\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1048576\n",
    },
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
@pytest.mark.parametrize("version", GROUPS)
def test_a_containers_cores_and_memory_are_read(version, tmp_path):
    assert limits.host_memory(tmp_path) > 2**20
    for name, text in GROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (limits.cores(tmp_path), limits.host_memory(tmp_path)) == (1, 2**20)
