import shutil
import subprocess

import pytest

from benchmarks.machines import cluster, wait_until


@pytest.fixture(autouse=True)
def secret(tmp_path, monkeypatch):
    """The file that the first launch makes. All machines see it, as with a shared home folder."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config/muster/secret"


@pytest.fixture
def machines(tmp_path):
    with cluster(2, tmp_path) as (_, made):
        yield made


@pytest.fixture
def ssh(machines, tmp_path):
    """Starts sshd on the second machine. Returns the variables with which mpirun logs in there."""
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"
    )
    (tmp_path / "known_hosts").write_text("beta " + key.with_suffix(".pub").read_text())
    (tmp_path / "ssh_config").write_text(
        f"IdentityFile {key}\nUserKnownHostsFile {tmp_path}/known_hosts\nBatchMode yes\n"
    )
    # sshd needs an account of its own, and takes one without a password for locked.
    (tmp_path / "passwd").write_text(
        f"root::0:0::{tmp_path}:/bin/sh\nsshd:*:65533:65533::/run:/bin/false\n"
    )
    machines[1].run("mount", "--bind", tmp_path / "passwd", "/etc/passwd")
    # Its unprivileged half runs in this folder.
    machines[1].run("mkdir", "-p", "-m", "755", "/var/empty")
    server = machines[1].start(shutil.which("sshd"), "-D", "-e", "-f", tmp_path / "sshd_config")
    wait_until(lambda: server.output())
    assert "listening" in server.output(), server.output()
    client = f"{shutil.which('ssh')} -F {tmp_path}/ssh_config"
    return {"PRTE_MCA_plm_ssh_agent": client, "OMPI_MCA_plm_rsh_agent": client}


@pytest.fixture
def slurm(machines, tmp_path):
    """Starts Slurm with a node on each machine. Returns the variables that its commands need."""
    config = tmp_path / "slurm.conf"
    config.write_text(f"""
        ClusterName=test
        SlurmctldHost=alpha
        AuthType=auth/none
        CredType=cred/none
        SlurmUser=root
        TmpFS=/run
        ProctrackType=proctrack/pgid
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool-%n
        NodeName=alpha,beta CPUs=4
        PartitionName=all Nodes=ALL Default=YES
    """)
    variables = {"SLURM_CONF": str(config)}
    machines[0].start("slurmctld", "-D", **variables)
    for machine in machines:
        machine.start("slurmd", "-D", **variables)
    wait_until(lambda: machines[0].run("sinfo", "-h", "-o", "%t %D", **variables) == "idle 2\n")
    return variables
