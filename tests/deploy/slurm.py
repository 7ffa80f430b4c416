"""A single-node Slurm cluster on loopback, with all its files in a temporary directory."""

import os
import secrets
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prerequisites import find_free_port, require_programs, require_root
from processes import Process, run_command, wait_until

SLURM_CONF_TEMPLATE = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
# Declare 16 CPUs regardless of the hardware, so that several jobs can run concurrently.
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def start_cluster():
    """Starts the cluster, and yields the path of its slurm.conf for use as SLURM_CONF."""
    require_programs("munged", "slurmctld", "slurmd", "srun", "sbatch", "unshare")
    require_root()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o755)  # munged requires a world-accessible socket directory.
        key = directory / "munge.key"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        file_flags = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(
            Process("munged", "--foreground", f"--socket={directory}/munge.socket", *file_flags)
        )
        wait_until((directory / "munge.socket").exists, "munged")

        path = directory / "slurm.conf"
        path.write_text(
            SLURM_CONF_TEMPLATE.format(
                directory=directory, controller_port=find_free_port(), node_port=find_free_port()
            )
        )
        for daemon in ("slurmctld", "slurmd"):
            # Each daemon binds the address of its hostname, so set that to localhost in a UTS namespace.
            script = f"hostname localhost && exec {daemon} -D"
            stack.enter_context(
                Process("unshare", "--uts", "sh", "-c", script, variables={"SLURM_CONF": path})
            )
        wait_until(
            lambda: run_command("sinfo", "--noheader", "--format=%T", SLURM_CONF=path) == "idle", "the node"
        )
        # Cancel all jobs on exit: tasks are outside slurmd's process group, so they would outlive it.
        stack.callback(run_command, "scancel", "--partition=all", SLURM_CONF=path)
        yield os.fspath(path)
