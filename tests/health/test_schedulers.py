"""Against a real slurmctld with its slurmd, and a real kube-apiserver."""

import json
import time
from contextlib import contextmanager

import pytest

from laggard.health.schedulers.kubernetes import TAINT, Kubernetes
from laggard.health.schedulers.slurm import Slurm
from scripts.schedulers.servers import LocalKubernetes, LocalSlurm
from tests.health.bench import FOR_EVER
from tests.support import ROOT

HOSTILE = ["n1; touch {0}", "$(touch {0})", "`touch {0}`", "n1 State=DOWN", "n[1-4]", "n1,n2", "ALL", "--all"]


@contextmanager
def started(kind, folder):
    with kind(folder) as servers, pytest.MonkeyPatch.context() as patch:
        for name, value in servers.environment.items():
            patch.setenv(name, value)
        yield servers


class MixedSlurm(LocalSlurm):
    NODES = ("n1", "n2", "n3", "n4", "n5")
    GPU_NODES = ("n1", "n3", "n4", "n5")


@pytest.fixture
def slurm(scontrol, tmp_path_factory, request):
    with started(getattr(request, "param", LocalSlurm), tmp_path_factory.mktemp("slurm")) as servers:
        yield servers
        servers.run("scancel", "--me")
        wait_for(lambda: not servers.run("squeue", "-h"))


@pytest.fixture(scope="module")
def kubernetes(kubectl, openssl, tmp_path_factory):
    with started(LocalKubernetes, tmp_path_factory.mktemp("kubernetes")) as servers:
        yield servers


def wait_for(reached):
    deadline_s = time.monotonic() + 60
    while not reached():
        assert time.monotonic() < deadline_s
        time.sleep(0.1)


def shown(slurm, name):
    return slurm.run("sinfo", "-hN", "-n", name, "-o", "%T %E").strip()


def create(kubernetes, kind, name, spec, labels=None, version="v1"):
    record = {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}
    (kubernetes.folder / "record.json").write_text(json.dumps(record))
    kubernetes.run(kubernetes.KUBECTL, "create", "--validate=false", "-f", "record.json")


def stored(kubernetes, name):
    return json.loads(kubernetes.run(kubernetes.KUBECTL, "get", "node", name, "-o", "json"))


def test_slurm_drains_and_resumes_our_node_and_leaves_an_admins_alone(slurm, bench):
    b = bench(scheduler="slurm", sweep={"command": []})
    slurm.run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=bad DIMM [slot 3]")
    b.report("n1", summary='It is "slow"\n$(reboot) State=IDLE')
    b.report("n2", job="other")
    b.tick()
    assert shown(slurm, "n1") == "drained laggard: It is 'slow' $(reboot) State=IDLE"
    for name in ("n1", "n2"):
        b.say("release", name)
    assert shown(slurm, "n1").startswith("idle")
    assert shown(slurm, "n2") == "drained bad DIMM [slot 3]" and "bad DIMM [slot 3])" in b.reasons("n2")


def test_slurm_takes_a_name_with_shell_or_range_characters_as_one_unknown_name(slurm, tmp_path):
    scheduler = Slurm(["scontrol"])
    for name in HOSTILE:
        assert scheduler.drain(name.format(tmp_path / "ran"), "why").status == "failed"
    assert not (tmp_path / "ran").exists()
    assert all(machine.drain == "none" and machine.idle for machine in scheduler.machines().values())


def test_slurm_requeues_a_hung_job_once_and_without_its_node(slurm, bench):
    job = slurm.run("sbatch", "--parsable", "--exclude=n[3-4]", "--wrap", "sleep 300").strip()
    wait_for(lambda: slurm.run("squeue", "-ho", "%T %N").strip() == "RUNNING n1")
    scheduler = Slurm(["scontrol"])
    assert scheduler.requeue(job, ["n2"], time.time()).status == "failed"
    assert "restarted already" in scheduler.requeue(job, ["n1"], time.time() - 600).detail

    b = bench(scheduler="slurm", restart={"allowed": True}, sweep={"command": []})
    b.report("n1", job=job, kind="rank_hang", lasted_s=0)
    b.tick()
    assert "restarted" in b.events("n1"), b.reasons()
    assert scheduler.requeue(job, ["n1"], b.now_s).status == "done"  # As after a crash.
    record = slurm.run("scontrol", "show", "job", job)
    excluded = slurm.run("scontrol", "show", "hostnames", record.split("ExcNodeList=")[1].split()[0])
    assert "Restarts=1 " in record and sorted(excluded.split()) == ["n1", "n3", "n4"]


def job_field(slurm, job, name):
    return slurm.run("scontrol", "show", "job", job).split(f" {name}=")[1].split()[0]


def test_slurm_requeues_one_task_of_an_array_even_by_the_arrays_own_id(slurm):
    array = slurm.run("sbatch", "--parsable", "--array=0-2", "--wrap", "sleep 300").strip()
    wait_for(lambda: slurm.run("squeue", "-hro", "%T").split() == ["RUNNING"] * 3)
    tasks = {row[0]: row[1:] for row in map(str.split, slurm.run("squeue", "-ho", "%A %K %N").splitlines())}
    task, node = tasks[array]
    assert Slurm(["scontrol"]).requeue(array, [node], time.time()).status == "done"
    for index in "012":
        expected = ("1", node) if index == task else ("0", "(null)")
        assert (
            tuple(job_field(slurm, f"{array}_{index}", key) for key in ("Restarts", "ExcNodeList"))
            == expected
        )


def test_slurm_requeues_a_heterogeneous_job_whole_and_excludes_the_node_from_each_part(slurm, tmp_path):
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\nsleep 300\n")
    leader = slurm.run("sbatch", "--parsable", "-N1", ":", "-N1", str(script)).strip()
    wait_for(lambda: slurm.run("squeue", "-ho", "%T").split() == ["RUNNING"] * 2)
    node = job_field(slurm, f"{leader}+1", "NodeList")
    assert Slurm(["scontrol"]).requeue(leader, [node], time.time()).status == "done"
    for part in (f"{leader}+0", f"{leader}+1"):
        assert (job_field(slurm, part, "Restarts"), job_field(slurm, part, "ExcNodeList")) == ("1", node)


def test_slurm_excludes_no_node_that_the_job_cannot_do_without(slurm):
    job = slurm.run("sbatch", "--parsable", "-N4", "--wrap", "sleep 300").strip()
    wait_for(lambda: slurm.run("squeue", "-ho", "%T").strip() == "RUNNING")
    assert "cannot run without n2" in Slurm(["scontrol"]).requeue(job, ["n2"], time.time()).detail
    assert (job_field(slurm, job, "Restarts"), job_field(slurm, job, "ExcNodeList")) == ("1", "(null)")


@pytest.mark.parametrize("slurm", [MixedSlurm], indirect=True)
def test_slurm_counts_only_gpu_nodes_of_the_partition_as_spares_and_partners(slurm, bench):
    slurm.run("scontrol", "update", "PartitionName=all", "Nodes=n[1-2,4-5]")
    slurm.run("scontrol", "create", "PartitionName=other", "Nodes=n3")
    b = bench(scheduler="slurm", caps={"min_spares": 3}, sweep={"command": FOR_EVER})
    b.report("n1")
    b.tick()
    assert b.out() == [] and "min_spares" in b.reasons("n1")
    b.say("adopt", "n1")
    b.tick()
    assert [action.others for action in b.fleet.pending.values()] == [("n4", "n5")]


def test_the_slurm_recipe_sweeps_a_suspect_without_draining_it(slurm, bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = [str(ROOT / "examples/slurm/sweep.sh"), "{node}", "{nodes}", "{seconds}"]
    b = bench(scheduler="slurm", sweep={"command": [*recipe, "cat", str(tmp_path / "sweep.json")]})
    b.sweeps_show("n4")
    b.report("n4", kind="rank_hang", cause="unknown", lasted_s=0)
    b.until(lambda: {"sweep_passed", "sweep_inconclusive"} & set(b.events()))
    assert b.events("n4") == ["left_out", "advice", "sweep_started", "sweep_passed", "healthy"], b.reasons()
    assert not any("DRAIN" in log.read_text() for log in slurm.folder.glob("slurmctld-*.log"))


def test_the_slurm_recipe_sweeps_a_drained_node_that_no_other_job_can_enter(
    slurm, bench, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    recipe = [str(ROOT / "examples/slurm/sweep.sh"), "{node}", "{nodes}", "{seconds}"]
    b = bench(scheduler="slurm", sweep={"command": [*recipe, "cat", str(tmp_path / "sweep.json")]})
    b.sweeps_show("n4")
    b.say("adopt", "n4")
    slurm.run("sbatch", "--nodelist=n4", "--wrap", f"date +%s >{tmp_path}/entered")
    b.until(lambda: "sweep_passed" in b.events("n4") or b.node("n4").sweep_tries or not b.out())
    passed_s = int(time.time())
    b.tick()
    assert b.events("n4") == ["quarantined", "drained", "sweeping", "sweep_passed", "probation", "resumed"], (
        b.reasons()
    )
    assert "No reservations" in slurm.run("scontrol", "show", "reservation")
    wait_for(lambda: (tmp_path / "entered").exists() and (tmp_path / "entered").read_text())
    assert int((tmp_path / "entered").read_text()) >= passed_s - 1


def test_kubernetes_cordons_with_owner_and_reason_and_keeps_other_taints(kubernetes, bench):
    theirs = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    create(kubernetes, "Node", "gpu-1", {"taints": [theirs]})
    b = bench(scheduler="kubernetes", scheduler_command=[kubernetes.KUBECTL], sweep={"command": []})
    b.report("gpu-1")
    b.tick()
    node = stored(kubernetes, "gpu-1")
    assert node["spec"]["unschedulable"] and [one["key"] for one in node["spec"]["taints"]] == [
        theirs["key"],
        TAINT,
    ]
    assert node["metadata"]["annotations"] == {"laggard/owner": "laggard", "laggard/reason": "It is slow."}

    kubernetes.run(kubernetes.KUBECTL, "uncordon", "gpu-1")
    b.tick(10)
    node = stored(kubernetes, "gpu-1")
    assert b.node("gpu-1").state == "probation"
    assert node["spec"] == {"taints": [theirs]} and "annotations" not in node["metadata"]


def test_kubernetes_returns_only_its_own_cordon_and_sees_gpu_pods(kubernetes, tmp_path):
    create(kubernetes, "Node", "gpu-2", {"unschedulable": True})
    create(kubernetes, "Node", "gpu-3", {})
    for name, limits in (("gpu-2", {"nvidia.com/gpu": 8}), ("gpu-3", {"cpu": 1})):
        container = {"name": "main", "image": "none", "resources": {"limits": limits}}
        create(kubernetes, "Pod", f"on-{name}", {"nodeName": name, "containers": [container]})
    scheduler = Kubernetes([kubernetes.KUBECTL])
    machines = scheduler.machines()
    assert (machines["gpu-2"].idle, machines["gpu-3"].idle) == (False, True)
    assert scheduler.drain("gpu-2", "why").status == scheduler.resume("gpu-2").status == "theirs"
    assert scheduler.drain(f"gpu-3; touch {tmp_path}/ran", "why").status == "failed"
    assert scheduler.drain("gpu-3", "why").status == scheduler.resume("gpu-3").status == "done"
    assert (
        stored(kubernetes, "gpu-2")["spec"] == {"unschedulable": True}
        and stored(kubernetes, "gpu-3")["spec"] == {}
    )
    assert not (tmp_path / "ran").exists()


def test_kubernetes_finds_dra_gpus_and_takes_spares_only_from_the_same_pool(kubernetes):
    for name, pool in (("dra-1", "a"), ("dra-2", "a"), ("dra-3", "b"), ("cpu-1", "a")):
        create(kubernetes, "Node", name, {}, {"karpenter.sh/nodepool": pool})
        if name.startswith("dra"):
            devices = {
                "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
                "devices": [{"name": "gpu-0"}],
            }
            spec = {"driver": "gpu.nvidia.com", "nodeName": name, **devices}
            create(kubernetes, "ResourceSlice", name, spec, version="resource.k8s.io/v1")
    machines = Kubernetes([kubernetes.KUBECTL]).machines()
    assert [name for name, one in machines.items() if one.can_replace(machines["dra-1"])] == [
        "dra-1",
        "dra-2",
    ]


def test_the_agents_daemon_set_tolerates_our_taint():
    assert f"{{key: {TAINT}, operator: Exists}}" in (ROOT / "examples/laggard-agent.yaml").read_text()
