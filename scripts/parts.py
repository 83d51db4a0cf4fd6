"""The real programs and data that tests run against. `python3 -m scripts.parts` installs them on Debian.

Each row of PARTS is also a pytest fixture of that name, whose value is the part's path (see tests/plugin.py).
This file needs only the standard library, because it runs before anything is installed.
"""

import ipaddress
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from scripts.kafka import broker
from scripts.kafka.broker import TOOLS

ROOT = TOOLS.parent
SYSTEM_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"


class MissingPart(Exception):
    """Says how to get the part."""


@dataclass(frozen=True)
class Debian:
    """Programs on PATH, each with the Debian package that has it. The first is the part's path."""

    title: str
    programs: dict[str, str]
    check: Callable[[], None] = lambda: None

    def find(self):
        if packages := self.packages():
            raise MissingPart(f"apt install {' '.join(packages)}")
        self.check()
        return Path(shutil.which(next(iter(self.programs)), path=SYSTEM_PATH))

    def packages(self):
        absent = [name for name in self.programs if not shutil.which(name, path=SYSTEM_PATH)]
        return sorted({self.programs[name] for name in absent})


@dataclass(frozen=True)
class Conda:
    """An environment under .tools, from conda-forge and then PyPI. The first program is the part's path."""

    title: str
    folder: str
    programs: str
    conda: str
    pip: str = ""

    def find(self):
        paths = [TOOLS / self.folder / "bin" / name for name in self.programs.split()]
        if not all(path.exists() for path in paths):
            raise MissingPart(f"`make parts` installs it in .tools/{self.folder}, from conda-forge")
        return paths[0]

    def install(self):
        prefix = TOOLS / self.folder
        channel = ("--override-channels", "-c", "conda-forge")
        run("micromamba", "create", "-q", "-y", "-p", prefix, *channel, *self.conda.split())
        if self.pip:
            run(prefix / "bin" / "python", "-m", "pip", "install", "--quiet", *self.pip.split())


@dataclass(frozen=True)
class Venv:
    """Packages from PyPI in a virtual environment under .tools, over a `Conda` part that comes before it."""

    title: str
    folder: str
    base: Conda
    pip: str

    def find(self):
        self.base.find()
        if not self._receipt.exists() or self._receipt.read_text() != self.pip:
            raise MissingPart(f"`make parts` installs them in .tools/{self.folder}, from PyPI")
        return TOOLS / self.folder / "bin" / "python"

    @property
    def _receipt(self):
        return TOOLS / self.folder / "installed.txt"

    def install(self):
        prefix = TOOLS / self.folder
        run(self.base.find(), "-m", "venv", "--system-site-packages", prefix)
        run(prefix / "bin" / "python", "-m", "pip", "install", "--quiet", *self.pip.split())
        self._receipt.write_text(self.pip)


@dataclass(frozen=True)
class DebianModule:
    """A Python module that only Debian builds. The part's path is the Python that has it."""

    title: str
    module: str

    def find(self):
        for folder in os.get_exec_path():
            python = shutil.which("python3", path=folder)
            if python and not subprocess.call(
                [python, "-c", f"import {self.module}"], stderr=subprocess.DEVNULL
            ):
                return Path(python)
        raise MissingPart(f"apt install python3-{self.module}")

    def packages(self):
        return [] if is_present(self) else [f"python3-{self.module}"]


@dataclass(frozen=True)
class Data:
    """A folder that an environment variable names. It cannot be installed."""

    title: str
    variable: str
    page: str

    def find(self):
        folder = os.environ.get(self.variable)
        if not folder or not Path(folder).is_dir():
            raise MissingPart(f"set {self.variable} to their folder; see {self.page}")
        return Path(folder).resolve()


def check_kafka_jars():
    if not broker.JARS.is_dir():
        raise MissingPart("`make parts` fetches its jars")


def check_host_is_loopback():
    """Slurm can bind only to every address, or to that of the host's name."""
    try:
        local = ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        local = False
    if not local:
        raise MissingPart("make the host's name resolve to loopback, or Slurm would listen outside")


def check_network_namespaces():
    if subprocess.call(["unshare", "--map-root-user", "--net", "true"], stderr=subprocess.DEVNULL):
        raise MissingPart("allow user namespaces, or the frameworks' launchers would listen outside")


TORCH = Conda("PyTorch", "torch", "python torchrun", "python=3.11 pytorch-cpu=2.13 numpy")
FRAMEWORKS = "transformers==5.27.1 accelerate==1.16.0 lightning==2.6.6 deepspeed==0.20.3"

PARTS = {
    "torch_python": TORCH,
    "old_torch_python": Conda("PyTorch 2.5", "torch-2.5", "python", "python=3.10 pytorch-cpu=2.5 pip"),
    "frameworks_python": Venv("Training frameworks", "frameworks", TORCH, FRAMEWORKS),
    "unshare": Debian("Network namespaces", {"unshare": "util-linux"}, check_network_namespaces),
    "kubectl": Conda(
        "Kubernetes",
        "kube",
        "kubectl kube-apiserver etcd",
        "kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4",
    ),
    "docker_compose": Conda("Docker Compose", "compose", "docker-compose", "docker-compose=5"),
    "kafka_java": Debian("Kafka", {"java": "default-jre-headless", "mvn": "maven"}, check_kafka_jars),
    "scontrol": Debian(
        "Slurm",
        {"scontrol": "slurm-client", "slurmctld": "slurmctld", "slurmd": "slurmd", "munged": "munge"},
        check_host_is_loopback,
    ),
    "chromium": Debian("Chromium", {"chromium": "chromium"}),
    "git": Debian("Git", {"git": "git"}),
    "kcat": Debian("kcat", {"kcat": "kcat"}),
    "openssl": Debian("OpenSSL", {"openssl": "openssl"}),
    "prometheus": Debian("Prometheus", {"prometheus": "prometheus"}),
    "simgrid_python": DebianModule("SimGrid", "simgrid"),
    "real_data": Data("Public recordings", "LAGGARD_REAL_DATA", "docs/figures.md#public-data-in-the-tests"),
}


def is_present(part):
    try:
        part.find()
    except MissingPart:
        return False
    return True


def run(*command):
    if subprocess.call(command, cwd=ROOT):
        sys.exit(f"error: this failed: {' '.join(map(str, command))}")


def install_system_parts():
    debian = [part for part in PARTS.values() if isinstance(part, Debian | DebianModule)]
    if packages := [package for part in debian for package in part.packages()]:
        run("bash", ".ci/apt-install.sh", *packages)
    broker.classpath()


def install():
    environments = [
        part for part in PARTS.values() if isinstance(part, Conda | Venv) and not is_present(part)
    ]
    if environments and not shutil.which("micromamba"):
        sys.exit("error: micromamba is needed, to install from conda-forge")
    with ThreadPoolExecutor() as pool:
        system = pool.submit(install_system_parts)
        for environment in environments:
            environment.install()
        system.result()


if __name__ == "__main__":
    try:
        install()
    except broker.BrokerError as error:
        sys.exit(f"error: {error}")
