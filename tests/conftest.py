import contextlib
import ctypes.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import settings

pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run many more processes than there are cores, so none may spin while it waits.
os.environ.update(OMP_WAIT_POLICY="passive", OMPI_MCA_mpi_yield_when_idle="1", MPIR_CVAR_ENABLE_HEAVY_YIELD="1")

CLUSTER_SCRIPT = Path(__file__).parent / "slurm-cluster.sh"


def pytest_addoption(parser):
    parser.addoption("--require-slurm", action="store_true", help="fail the tests that would skip for want of Slurm")


@pytest.fixture(scope="session")
def lacking(request):
    """Call it with what is missing for a test on Slurm."""
    return pytest.fail if request.config.getoption("--require-slurm") else pytest.skip


@pytest.fixture(autouse=True)
def _own_folder_and_path(tmp_path, monkeypatch):
    """hpcpar enters an experiment's folder; each test starts in one of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("HPCPAR_SITE", "HPCPAR_ACCOUNT"):
        monkeypatch.delenv(name, raising=False)


@contextlib.contextmanager
def _private_slurm(lacking, accounting):
    """A private four-node Slurm. Tests never submit to a cluster that they did not start."""
    programs = ["slurmctld", "slurmd", "sbatch", "munged", "ss", *["slurmdbd", "mariadbd"] * accounting]
    if missing := [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]:
        lacking(f"needs Slurm: {', '.join(missing)} not installed")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # short, for the sockets inside it
        Path(folder).chmod(0o755)
        environment = {**os.environ, "PORT": str(_free_ports(14)), "REQUEUE_S": "5"}
        if accounting:  # and a queue that soon forgets, so that the accounts are needed
            environment |= {"ACCT": "1", "EXTRA_CONF": "MinJobAge=2"}
        up = subprocess.run(["bash", CLUSTER_SCRIPT, "up", folder], env=environment, capture_output=True, text=True)
        if up.returncode:
            lacking(f"needs Slurm, which did not start: {up.stderr}")
        try:
            yield dict(word.split("=", 1) for word in up.stdout.split() if word != "export")
        finally:
            subprocess.run(["bash", CLUSTER_SCRIPT, "down", folder], env=environment, check=True)


@pytest.fixture(scope="session")
def _cluster(lacking):
    with _private_slurm(lacking, accounting=False) as variables:
        yield variables


@pytest.fixture
def accounting_cluster(lacking, monkeypatch):
    with _private_slurm(lacking, accounting=True) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture
def cluster(_cluster, monkeypatch):
    for name, value in _cluster.items():
        monkeypatch.setenv(name, value)
    yield
    subprocess.run(["scancel", "--partition=main"], check=True)


@pytest.fixture
def site(tmp_path, lacking):
    def make(library=None, **keys):
        env = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        if library == "openmpi":
            if not shutil.which("mpirun.openmpi"):
                lacking("needs Open MPI")
            env["MPI4PY_LIBMPI"] = ctypes.util.find_library("mpi")
        elif library == "mpich" and not Path(sys.prefix, "bin/mpiexec.hydra").exists():
            lacking("needs the mpich wheel")
        path = tmp_path / "site.yaml"
        base = {"name": "lab", "partition": "main", "gpus_per_node": 2, "cpus_per_node": 8, "env": env}
        path.write_text(yaml.safe_dump({**base, **keys}))
        return path

    return make


def _free_ports(count):
    def is_free(port):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                return False
        return True

    first = 17000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])  # each may start a cluster at once
    return next(start for start in range(first, 30000, 100) if all(map(is_free, range(start, start + count))))
