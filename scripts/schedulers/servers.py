"""Real Slurm and Kubernetes control planes on loopback, for tests. Each keeps its state in one folder."""

import getpass
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

from scripts.kafka.broker import TOOLS, free_port
from scripts.parts import SYSTEM_PATH

START_TIMEOUT_S = 90


class Servers:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.environment = {}
        self._processes = []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def run(self, *command):
        done = self._try(command)
        if done.returncode:
            raise RuntimeError(f"{command}: {done.stderr}")
        return done.stdout

    def _try(self, command):
        environment = os.environ | self.environment
        return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=self.folder)

    def _spawn(self, program, *arguments):
        with (self.folder / f"{Path(program).name}-{len(self._processes)}.log").open("w") as log:
            command = [shutil.which(program, path=SYSTEM_PATH), *map(str, arguments)]
            environment = os.environ | self.environment
            self._processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))

    def _wait_for(self, ready):
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while not ready():
            if time.monotonic() > deadline_s or any(one.poll() is not None for one in self._processes):
                logs = "\n".join(log.read_text()[-1500:] for log in self.folder.glob("*.log"))
                raise RuntimeError(f"the servers did not start:\n{logs}")
            time.sleep(0.1)


class LocalSlurm(Servers):
    """slurmctld, with one slurmd for each node, so that jobs really run."""

    NODES = ("n1", "n2", "n3", "n4")
    GPU_NODES = ()
    """Each of these has one GPU, which is only a device file."""

    def _start(self):
        folder, host, user = self.folder, socket.gethostname(), getpass.getuser()
        key, munge = folder / "munge.key", folder / "munge"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("pid", "seed"))
        self._spawn("munged", "--foreground", "--force", f"--socket={munge}", f"--key-file={key}", *files)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": host.split(".")[0] + f"({host})",
            "SlurmctldPort": free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": user,
            "SlurmdUser": user,
            "AuthInfo": f"socket={munge},cred_expire=5",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "ProctrackType": "proctrack/pgid",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
            "SlurmdParameters": "config_overrides",
            "MessageTimeout": 5,
            "GresTypes": "gpu",
            "MailProg": "/bin/true",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [
            f"NodeName={name} NodeHostname={host} NodeAddr={host} Port={free_port()}"
            + " Gres=gpu:1" * (name in self.GPU_NODES)
            for name in self.NODES
        ]
        gpus = (f"NodeName={name} Name=gpu File=/dev/null\n" for name in self.GPU_NODES)
        (folder / "gres.conf").write_text("".join(gpus))
        lines.append("PartitionName=all Nodes=ALL Default=YES")
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._wait_for(munge.exists)
        self._spawn("slurmctld", "-D", "-c", "-i")
        self._wait_for(lambda: " is UP" in self._try(["scontrol", "ping"]).stdout)
        for name in self.NODES:
            self._spawn("slurmd", "-D", "-N", name)
        self._wait_for(lambda: self.run("sinfo", "-hNo", "%T").split() == ["idle"] * len(self.NODES))


class LocalKubernetes(Servers):
    """kube-apiserver and etcd. No kubelet runs: nodes and pods are only records."""

    BIN = TOOLS / "kube" / "bin"
    KUBECTL = str(BIN / "kubectl")

    def _start(self):
        folder, token, port = self.folder, secrets.token_hex(16), free_port()
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            str(self.BIN / "etcd"),
            f"--data-dir={folder}/etcd",
            "--unsafe-no-fsync",
            *(f"--{flag}={etcd}" for flag in ("listen-client-urls", "advertise-client-urls")),
            *(f"--{flag}={peer}" for flag in ("listen-peer-urls", "initial-advertise-peer-urls")),
            f"--initial-cluster=default={peer}",
        )
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        self.run(*request.split(), "-keyout", "key.pem", "-out", "certificate.pem")
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self._spawn(
            str(self.BIN / "kube-apiserver"),
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens.csv",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--service-account-issuer=https://127.0.0.1",
            *(f"--service-account-{flag}={key}" for flag in ("key-file", "signing-key-file")),
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.environment = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
        self._wait_for(lambda: not self._try([self.KUBECTL, "get", "namespace", "default"]).returncode)
