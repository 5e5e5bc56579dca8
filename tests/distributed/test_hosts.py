"""Real processes, which listen on loopback only, and mocks for any other address."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from unittest import mock

import jax
import numpy as np
import psutil
import pytest
from flax import nnx
from oracles import assert_close
from run_tables import FLAGS, FOLDS, SAVED_RUN, clouds

import mtt
from mtt.cli import main
from mtt.distributed import _hosts

STATED = 45  # seconds, within which the others end
BIND = "JAX_COORDINATOR_BIND_ADDRESS"


@pytest.fixture
def start(tmp_path):
    """Starts Python once for each process id. Nothing outlives the test."""
    started = []

    def start(*arguments, ids=(0, 1), devices=1, **variables):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower()}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # only one process would write to it
        environment |= {"JAX_COORDINATOR_ADDRESS": address, "MTT_PROCESSES": "2"}
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        environment |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", **variables}
        environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
        for i in ids:
            with (log := tmp_path / f"{len(started)}.log").open("w") as file:
                process = subprocess.Popen(
                    [sys.executable, *arguments],
                    env=environment | {"MTT_PROCESS_ID": str(i)},
                    cwd=tmp_path,
                    stdout=file,
                    stderr=file,
                )
            process.log = log
            started.append(process)
        return started[-len(ids) :]

    yield start
    for process in started:
        process.kill()
        process.wait()


def outputs(processes, status=0):
    codes = [process.wait(900) for process in processes]
    texts = [process.log.read_text() for process in processes]
    assert codes == [status] * len(codes), "\n".join(texts)
    return texts


def wait_for(path, processes):
    deadline = time.monotonic() + 400
    while not path.exists():
        assert time.monotonic() < deadline
        assert all(x.poll() is None for x in processes), [x.log.read_text() for x in processes]
        time.sleep(0.02)


def script(text):
    head = "import jax, mtt, numpy as np\nfrom flax import nnx\nmtt.distributed.initialize()\n"
    return "-c", head + textwrap.dedent(text)


@pytest.mark.slow
def test_one_script_trains_evaluates_and_saves_on_both_axes(start, tmp_path):
    program = """
    import json, os, polars as pl, pytest, sys
    sys.stderr.isatty = lambda: True  # or no process would draw a bar
    own = jax.process_index()
    mesh = jax.make_mesh((2, 2), ("atoms", "batch"))  # the ring crosses the processes
    task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2, atoms=13), mtt.tasks.MeanShift())
    model = mtt.Transformer(2, 2, width=8, depth=1, rngs=nnx.Rngs(0))
    result = mtt.fit(model, task, 5, batch_size=4, mesh=mesh, checkpoints="checkpoint")
    report = mtt.evaluate(result.model, task, count=3, sizes=[], mesh=mesh)
    mtt.save(result.model, "model")
    mu = mtt.distributed.shard(mtt.Measure(np.arange(14).reshape(7, 2)), mesh)
    nu = mtt.load("model").with_kernel(mtt.kernels.Ring(mesh)).push(mu)
    assert repr(nu) == "Measure(8 atoms in ℝ²)"
    figures = [*result.history["loss"], report["mean_error"], *nu.mean().tolist()]
    with open(f"{own}.json", "w") as file:
        json.dump(figures, file)

    sharding = jax.NamedSharding(mesh, jax.P("atoms"))
    points = jax.make_array_from_process_local_data(sharding, np.full((3, 2), own, "f"))
    mu = mtt.distributed.shard(jax.jit(mtt.Measure)(points), mesh)
    assert mu.mean().tolist() == pytest.approx([0.5, 0.5])
    ring = model.with_kernel(mtt.kernels.Ring(mesh))
    gradient = jax.jit(jax.grad(lambda model, mu: model.push(mu).mean().sum()))(ring, mu)
    assert gradient.output.bias[...].tolist() == pytest.approx([1, 1])
    shifted = mtt.Task(task.sample, lambda mu: mu.push(lambda y: y + 1))  # on Sinkhorn's loss
    trained = result.model  # a new one would take many more steps, to find its units
    assert mtt.fit(trained, shifted, 1, batch_size=2, mesh=mesh, progress=False).stopped is None

    with pytest.raises(ValueError, match="a different task, loss, optimizer or mesh"):
        mtt.fit(model, task, 5, loss=lambda y, target: (y - own) ** 2, mesh=mesh, progress=False)
    with pytest.raises(ValueError, match="a different seed, count or data set"):
        mtt.evaluate(model, task, seed=own, mesh=mesh)
    with pytest.raises(ValueError, match="a different table"):
        table = {"land": [0, 0], "age": [10, 20 + own], "people": [1, 1]}
        mtt.predict_table(sys.argv[1], pl.DataFrame(table), mesh=mesh)
    with pytest.raises(ValueError, match="out of step"):
        mtt.load("model") if own else mtt.save(model, "model")
    with pytest.raises(RuntimeError, match="once, and before"):
        mtt.distributed.initialize()
    with pytest.raises(ValueError, match="Processes 0 and 1 have a different seed"):
        mtt.fit(model, task, 5, seed=own, mesh=mesh)
    with pytest.raises(ValueError, match="a different folder"):
        mtt.fit(model, task, 5, mesh=mesh, checkpoints=f"apart-{own}")
    with pytest.raises(ValueError, match="Process 1 does not see"):
        os.mkdir(f"disk-{own}")
        os.chdir(f"disk-{own}")
        mtt.save(model, "/proc/self/cwd/model")  # one path, and two folders
    os.chdir("..")
    with pytest.raises(ValueError, match="holds a saved model, and no checkpoint"):
        mtt.fit(model, task, 5, mesh=mesh, checkpoints="model")
    with pytest.raises(ValueError, match="Choose a path without"):
        mtt.fit(model, task, 5, mesh=mesh, checkpoints="a[1]")
    with pytest.raises(ValueError, match="a different model"):
        mtt.save(mtt.MLP(1, 1, rngs=nnx.Rngs(own)), "model")
    """
    first, second = outputs(start(*script(program), str(SAVED_RUN), devices=2))
    assert "5/5" in first
    assert "5/5" not in second

    task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2, atoms=13), mtt.tasks.MeanShift())
    model = mtt.Transformer(2, 2, width=8, depth=1, rngs=nnx.Rngs(0))
    result = mtt.fit(model, task, 5, batch_size=4, progress=False)
    report = mtt.evaluate(result.model, task, count=3, sizes=[])
    nu = result.model.push(mtt.Measure(np.arange(14).reshape(7, 2)))
    right = [*result.history["loss"], report["mean_error"], *nu.mean()]
    for own in (0, 1):
        assert_close(json.loads((tmp_path / f"{own}.json").read_text()), right)
        assert list(tmp_path.glob(f"checkpoint/arrays-*/state/ocdbt.process_{own}/d/*"))
    for name in ("model", "checkpoint"):
        for pair in zip(
            *map(jax.tree.leaves, (mtt.load(tmp_path / name), result.model)), strict=True
        ):
            assert_close(*pair)


@pytest.mark.slow
def test_a_killed_process_ends_the_other_and_a_restart_resumes(start, tmp_path):
    clouds().write_csv(table := tmp_path / "table.csv")
    command = ["fit", str(table), "--group", "site", "--points", "x", "--target", "centred"]
    command += [*FLAGS, *FOLDS, "--steps", "400", "--out"]

    def run(out):
        return start("-m", "mtt", *command, out, "--distributed")

    def metrics(out):
        return (tmp_path / out / "metrics.jsonl").read_text().splitlines()

    survivor, victim = processes = run("broken")
    wait_for(tmp_path / "broken" / "metrics.jsonl", processes)
    sockets = [x for process in processes for x in psutil.Process(process.pid).net_connections()]
    victim.kill()
    assert {x.laddr.ip.removeprefix("::ffff:") for x in sockets} == {"127.0.0.1"}
    assert survivor.wait(STATED) != 0
    assert len(metrics("broken")) < 400

    first, second = outputs(run("broken"))
    assert "Resuming" in first
    assert "transformer" in first
    assert "Resuming" not in second
    assert "transformer" not in second
    outputs(run("whole"))
    assert metrics("broken") == metrics("whole")

    assert main([*command, str(tmp_path / "local")]) == 0
    early = ([json.loads(x)["loss"] for x in metrics(out)[:20]] for out in ("whole", "local"))
    np.testing.assert_allclose(*early, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "fate"), [(0, "kill"), (1, "freeze"), (1, "raise")])
def test_a_process_that_waits_for_a_lost_one_ends(start, tmp_path, victim, fate):
    program = f"""
    import time
    from jax.experimental.multihost_utils import sync_global_devices
    if jax.process_index() == {victim}:
        open("ready", "w").close()
        assert {fate!r} != "raise"
        time.sleep(600)
    sync_global_devices("never")
    """
    processes = start(*script(program))
    wait_for(tmp_path / "ready", processes)
    if fate in ("kill", "freeze"):
        processes[victim].send_signal(signal.SIGKILL if fate == "kill" else signal.SIGSTOP)
    assert processes[1 - victim].wait(STATED) != 0


@pytest.mark.slow
def test_a_clean_exit_lets_the_others_finish(start):
    program = """
    import sys, time
    assert sys.excepthook is sys.__excepthook__ and sys.exit.__module__ == "sys"
    if jax.process_index() == 1:
        sys.exit(0)
    time.sleep(8)  # longer than a process stays after a failure
    """
    outputs(start(*script(program)))


TRAINING = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
own = jax.process_index()
task = mtt.Task(lambda key: mtt.Measure(jax.random.normal(key, (9, 2))), lambda mu, x: 2 * x)
model = mtt.MLP(2, 2, (), rngs=nnx.Rngs(0))
mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
def callback(progress):
    if own == 1 and progress.step == 7:
        EVENT
mtt.fit(model, task, 10**6, every=7, callback=callback, mesh=mesh, checkpoints="checkpoint")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "status"),
    [("os.kill(os.getpid(), 15)", -15), ("os.kill(os.getpid(), 2)", -2), ("sys.exit(1)", 1)],
)
def test_a_signal_or_an_exit_in_one_process_ends_all_with_a_checkpoint(
    start, tmp_path, event, status
):
    processes = start(*script(TRAINING.replace("EVENT", event)))
    wait_for(tmp_path / "checkpoint" / "model.json", processes)
    codes = [process.wait(STATED) for process in processes]
    assert codes == [status, status], [process.log.read_text() for process in processes]
    assert json.loads((tmp_path / "checkpoint" / "model.json").read_text())["training"]["step"] == 7


@pytest.mark.slow
def test_an_exit_before_training_ends_the_others_under_slurm(start, tmp_path):
    program = """
    import os
    os.environ["SLURM_PROCID"] = os.environ["SLURM_LOCALID"] = os.environ.pop("MTT_PROCESS_ID")
    del os.environ["MTT_PROCESSES"]
    """
    _, rest = script("open('ready', 'w').close()\njax.process_index() == 0 and exit(3)\n")
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    _, other = processes = start("-c", textwrap.dedent(program) + rest + TRAINING, **slurm)
    wait_for(tmp_path / "ready", processes)
    assert other.wait(STATED) == 1
    assert "process 0 has exited" in other.log.read_text()


@pytest.fixture
def network(monkeypatch):
    """A stand-in for the module `socket`, so that no name is looked up and no socket is opened."""
    stand_in = mock.MagicMock()
    stand_in.getaddrinfo.side_effect = lambda host, port, **_: [(0, 0, 0, "", (host, port))]
    monkeypatch.setattr(_hosts, "socket", stand_in)
    return stand_in


@pytest.fixture
def options_for_jax(network, monkeypatch):
    """Calls `initialize` in a mock job of Slurm's, and returns what JAX would have been given."""
    from jax._src.clusters import ClusterEnv, SlurmCluster

    def refuse(*_, **options):
        raise LookupError(options)

    def call(*arguments):
        with pytest.raises(LookupError) as raised:
            mtt.distributed.initialize(*arguments)
        return raised.value.args[0]

    monkeypatch.setattr(jax.distributed, "initialize", refuse)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(_hosts, "listen_only_on", mock.Mock())
    monkeypatch.setattr(ClusterEnv, "_cluster_types", [SlurmCluster])
    job = {"JOB_ID": "1", "STEP_NODELIST": "first.invalid,second.invalid", "NTASKS": "2"}
    for name, value in (job | {"PROCID": "0", "LOCALID": "0"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    return call


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"SLURM_NTASKS": "2"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ({"SLURM_NTASKS": "2", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({}, None),
    ],
)
def test_each_task_of_slurm_gets_its_gpus(variables, chosen, options_for_jax, monkeypatch):
    job = {"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "4", "CUDA_VISIBLE_DEVICES": "0,1"}
    for name, value in (job | variables).items():
        monkeypatch.setenv(name, value)
    assert options_for_jax()["local_device_ids"] == chosen


@pytest.mark.parametrize(
    ("arguments", "variables", "address"),
    [
        (("node1.invalid:8476", 2, 0), {}, "node1.invalid:8476"),
        (("[::1]:8476", 2, 0), {}, "[::1]:8476"),
        ((), {"JAX_COORDINATOR_ADDRESS": "node1.invalid:8476"}, "node1.invalid:8476"),
        ((), {"JAX_COORDINATOR_PORT": "8476"}, "first.invalid:8476"),
        (("outer.invalid:1", 2, 0), {BIND: "inner.invalid:2"}, "inner.invalid:2"),
        (("127.0.0.1:1", 2, 0), {BIND: "inner.invalid:2"}, "127.0.0.1:1"),
    ],
)
def test_the_coordinator_listens_on_one_address(
    arguments, variables, address, options_for_jax, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert options_for_jax(*arguments)["coordinator_bind_address"] == address


def test_cpus_listen_on_the_interface_that_leads_to_the_coordinator(options_for_jax, network):
    probe = network.socket.return_value.__enter__.return_value
    probe.getsockname.return_value = "the interface's address", 1234
    options_for_jax("node1.invalid:8476", 2, 1)
    (address,) = _hosts.listen_only_on.call_args.args
    assert address() == "the interface's address"
    probe.connect.assert_called_once_with(("node1.invalid", 8476))


def test_an_address_of_another_machine_is_refused(options_for_jax, network):
    network.socket.return_value.__enter__.return_value.bind.side_effect = OSError
    with pytest.raises(ValueError, match=f"node1.invalid is no address of this machine.*{BIND}"):
        options_for_jax("node1.invalid:8476", 2, 0)


def test_without_a_cluster_it_says_what_to_set(options_for_jax, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID")
    with pytest.raises(ValueError, match=r"found no cluster.*set JAX_COORDINATOR_ADDRESS"):
        options_for_jax()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alone", "message"),
    [(0, "not all processes joined the coordinator at"), (1, "did not answer within 2 s")],
)
def test_a_process_that_is_left_alone_says_so(start, alone, message):
    command = [
        "-m",
        "mtt",
        "fit",
        "a.csv",
        "--group",
        "a",
        "--points",
        "b",
        "--target",
        "c",
        "--out",
        "d",
        "--distributed",
    ]
    (text,) = outputs(start(*command, ids=[alone], MTT_TIMEOUT="2"), status=1)
    assert message in text
    assert len(text.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1", 2, 0), "must be host:port"),
        (("127.0.0.1:1", 2, 2), "below the 2 processes, got 2"),
        (("127.0.0.1:1", 0, 0), "processes must be a whole number"),
        (("127.0.0.1:1", 2), "MTT_PROCESS_ID must be a whole number of at least 0, got 'one'"),
    ],
)
def test_bad_settings_are_refused(arguments, message, monkeypatch):
    monkeypatch.setenv("MTT_PROCESS_ID", "one")
    with pytest.raises(ValueError, match=message):
        mtt.distributed.initialize(*arguments)
