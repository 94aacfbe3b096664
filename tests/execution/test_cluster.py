import os
import pickle
import shutil
import socket
import sys
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pandas as pd
import pytest

pytest.importorskip("distributed")

from dmharness.errors import UserError
from dmharness.execution import cluster, connection
from dmharness.execution.hardware import Card, Machine
from dmharness.execution.placement import Placement
from dmharness.execution.process import Unfit
from dmharness.execution.store import Store

from .loopback import Loopback, wait_until

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and process groups")

ADDED = """
    import os, signal
    import dmharness
    from neighbour import POWER

    def kill_dask_worker():
        if os.environ.get("IN_TEST_CLUSTER"):
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()

    @dmharness.divergence
    def gap(x, y):
        if os.path.exists("kill once"):
            os.remove("kill once")
            kill_dask_worker()
        return (x.mean(0) - y.mean(0)).abs().pow(POWER).sum()

    @dmharness.divergence
    def killer(x, y):
        kill_dask_worker()
"""


@pytest.fixture(scope="module")
def clusters():
    started = []
    yield started
    for each in started:
        each.close()


@pytest.fixture
def dask(clusters, tmp_path_factory):
    """Shared between tests, unless one has killed it."""
    if not clusters or clusters[-1].scheduler.poll() is not None:
        clusters.append(Loopback(tmp_path_factory.mktemp("dask")))
    return clusters[-1]


@pytest.fixture
def added(with_neighbour):
    return with_neighbour(ADDED)


def test_a_missing_extra_is_named(run, spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    for name in ("cluster", "connection", "hosting"):
        monkeypatch.delitem(sys.modules, f"dmharness.execution.{name}")
    with pytest.raises(UserError, match="extra `cluster`"):
        run(spec, cluster="")


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_scheduler_is_a_clear_error(run, spec, monkeypatch, tmp_path, listening):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.3)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"tcp://127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(UserError, match=f"Cannot reach a Dask scheduler at {address}"):
            run(spec, cluster=address)
    assert not (tmp_path / "out").exists()


def test_a_scheduler_without_workers_is_a_clear_error(run, spec, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "FIRST_WORKER_SECONDS", 0.3)
    with closing(Loopback(tmp_path)) as empty, pytest.raises(UserError, match="has no workers"):
        run(spec, cluster=empty.address)


def test_results_equal_a_local_runs_though_workers_are_killed(
    run, spec, dask, added, untimed, monkeypatch, tmp_path, capsys
):
    local = run(spec | {"seeds": 6}, "local", add=[added])
    connect, shared, sent = Placement.executor, connection.Connection.shared, []

    def connect_with_no_shared_disk(*arguments):
        shutil.rmtree(added.parent)
        return connect(*arguments)

    monkeypatch.setattr(Placement, "executor", connect_with_no_shared_disk)
    monkeypatch.setattr(connection.Connection, "shared", lambda *a: sent.append(a) or shared(*a))
    monkeypatch.setattr(cluster, "MOST_LOSSES", 2)
    (dask.folder / "kill once").touch()
    dask.staff(2)
    remote = run(spec | {"seeds": 6}, add=[added], jobs=None, cluster=dask.address)

    said = capsys.readouterr().err
    assert "4 cells, 2 at a time on cpu" in said
    assert said.count("Lost the worker") == 3
    assert len(sent) <= 2 + 3
    assert set(remote.query("method == 'killer'")["reason"]) == {
        "2 Dask workers died while they ran it"
    }
    assert set(remote.query("method == 'gap'")["status"]) == {"ok"}
    healthy = [untimed(each).query("method != 'killer'") for each in (local, remote)]
    pd.testing.assert_frame_equal(*healthy, check_exact=True)
    origins = [(tmp_path / name / "origins.json").read_text() for name in ("local", "out")]
    assert origins[0] == origins[1]
    wait_until(lambda: not dask.trainers())


def test_a_worker_with_other_code_is_reported_before_any_training(run, spec, dask, added, tmp_path):
    dask.staff(2)
    (dask.folder / "neighbour.py").write_text("POWER = 3")
    try:
        with pytest.raises(UserError, match=r"(?s)cannot be used.*tcp://.*neighbour.py differs"):
            run(spec, add=[added], cluster=dask.address)
    finally:
        (dask.folder / "neighbour.py").unlink()
    assert not (tmp_path / "out").exists()


def test_a_scheduler_that_dies_is_a_clear_error_and_loses_nothing(
    run, spec, dask, trained, monkeypatch
):
    save = Store.save

    def save_then_kill(*arguments):
        save(*arguments)
        dask.scheduler.kill()
        dask.scheduler.wait()

    dask.staff(2)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "save", save_then_kill)
        with pytest.raises(UserError, match="Lost the Dask scheduler"):
            run(spec, cluster=dask.address)
    assert "failed" not in set(run(spec)["status"])
    assert len(trained()) == 3


def cluster_of(machines, monkeypatch, say):
    """Each machine has one Dask worker of two threads."""
    greetings = []

    def submit(address, key, *_):
        found = machines[int(address)]
        greetings.append((Mock(), found if isinstance(found, Unfit) else pickle.dumps(found)))
        return greetings[-1][0]

    fake = SimpleNamespace(
        address="fake",
        workers=lambda: dict.fromkeys(map(str, range(len(machines))), 2),
        new_key=str,
        submit=submit,
        results=lambda patience: [greetings.pop(0) for _ in list(greetings)],
        cancel=lambda futures: None,
        close=lambda: None,
    )
    monkeypatch.setattr(cluster, "Connection", lambda address: fake)
    return closing(cluster.Cluster("fake", "auto", None, SimpleNamespace(code=b""), say))


def test_each_gpu_takes_one_worker_and_all_are_of_one_model(monkeypatch):
    three, said = [Card(uuid, "H100", 80) for uuid in "abc"], []
    machines = [Machine("bfloat16", c) for c in (three, three, three, [Card("d", "T4", 16)], [])]
    with cluster_of(machines, monkeypatch, said.append) as executor:
        assert (executor.size, executor.hardware.name) == (3, "cuda (H100)")
        assert executor.hardware.precision == "float32"
    assert [line.split()[2] for line in said] == ["2", "3", "4"]


def test_bfloat16_is_chosen_only_if_every_worker_has_it(monkeypatch):
    for second in ("bfloat16", "float32"):
        machines = [Machine("bfloat16", []), Machine(second, [])]
        with cluster_of(machines, monkeypatch, pytest.fail) as executor:
            assert (executor.size, executor.hardware.precision) == (4, second)


def test_late_workers_are_checked_and_a_run_does_not_wait_for_ever(monkeypatch):
    machines, said = [Machine("float32", [])], []
    monkeypatch.setattr(cluster, "POLL_SECONDS", -1)
    monkeypatch.setattr(cluster, "NEXT_WORKER_SECONDS", -1)
    with cluster_of(machines, monkeypatch, said.append) as executor:
        machines += [Unfit("torch is 1.0"), machines[0]]
        executor.finished(True), executor.finished(True)
        assert (executor.size, said) == (4, ["The worker 1 is left out: torch is 1.0."])
        machines.clear()
        with pytest.raises(UserError, match="no usable worker"):
            executor.finished(True)
