"""Slurm as one node on loopback, with its configuration, key and state in a private folder."""

import getpass
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.harness import is_running, run, wait_until
from support.s3_server import reserve_port

# The daemons can be made to listen only on the address of the host's name, so root gives them their own name.
AS_LOCALHOST = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]


def start(stack, folder, *command):
    log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
    path = f"{os.environ['PATH']}:/usr/sbin"
    command = [*(AS_LOCALHOST if os.geteuid() == 0 else []), *map(str, command)]
    daemon = subprocess.Popen(command, env=os.environ | {"PATH": path}, stdout=log, stderr=log)
    stack.callback(daemon.wait, 30)
    stack.callback(daemon.terminate)


@contextmanager
def cluster(folder, monkeypatch):
    user, munge = getpass.getuser(), folder / "munge.socket"
    name = "localhost" if os.geteuid() == 0 else socket.gethostname()
    host, address = name.split(".")[0], socket.gethostbyname(name)
    assert address.startswith("127."), f"run as root, or give {host} a loopback address in /etc/hosts, as Debian does"
    reservations = [reserve_port(), reserve_port()]
    ports = [reservation.getsockname()[1] for reservation in reservations]
    settings = f"""
        ClusterName=test
        SlurmctldHost={host}({address})
        SlurmctldPort={ports[0]}
        SlurmdPort={ports[1]}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmUser={user}
        SlurmdUser={user}
        AuthInfo=socket={munge},cred_expire=5
        StateSaveLocation={folder}
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        MpiDefault=none
        MailProg=/bin/true
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        SlurmdParameters=config_overrides
        KillWait=5
        NodeName={host} NodeAddr={address} CPUs=3
        PartitionName=all Nodes={host} Default=YES
    """
    (folder / "slurm.conf").write_text(settings)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with ExitStack() as stack:
        for reservation in reservations:
            stack.enter_context(reservation)
        files = [f"--{name}-file={folder}/munge.{name}" for name in ["key", "pid", "seed"]]
        # Without --force, munged wants every user to be able to reach its socket.
        start(stack, folder, "munged", "--foreground", "--force", f"--socket={munge}", *files)
        wait_until(munge.exists)
        start(stack, folder, "slurmctld", "-D")
        start(stack, folder, "slurmd", "-D")
        wait_until(lambda: run("sinfo", "--noheader", "--format=%t", status=None).stdout.strip() == "idle")
        sockets = [line.split()[1].split(":") for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        assert {bound[-2:] for bound, port in sockets if int(port, 16) in ports} == {"7F"}, "Slurm left loopback"
        try:
            yield
        finally:
            run("scancel", "--partition=all")
            wait_until(lambda: not run("squeue", "--noheader").stdout)


def kill_and_requeue(task):
    """As when a node fails. Requeueing alone would let the task's programs end in order."""
    job = run("squeue", "--noheader", "--jobs", task, "--format=%A").stdout.strip()
    pids = [int(line.split()[0]) for line in run("scontrol", "listpids", job).stdout.splitlines()[1:]]
    names = {Path(f"/proc/{pid}/comm").read_text().strip(): pid for pid in pids}
    names.pop("slurmstepd", None)
    # Once stopped, none reacts to another's death. The script stays, so that Slurm does not see the task fail.
    for pid in names.values():
        os.kill(pid, signal.SIGSTOP)
    del names["slurm_script"]
    assert "slicefs" in names
    for pid in names.values():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, names.values())))
    run("scontrol", "requeue", task)
