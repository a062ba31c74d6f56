"""A real Slurm of the test's own: a controller, and a slurmd on each of several hosts."""

import os
import subprocess

from tests import needs
from tests.daemon import eventually

# Its network is private, so it needs no munge. Every node has all of this machine's CPUs.
_CONFIG = """
ClusterName=trial
SlurmctldHost=login
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={home}/controller
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/controller.log
SlurmdLogFile={home}/%n.log
"""
BINDING = """
TaskPlugin=task/affinity
SelectTypeParameters=CR_CPU
NodeName={nodes} CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE OverSubscribe=FORCE
"""
# Jobs share nodes, and as by default nothing holds one to its part.
TRUSTING = """
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu
NodeName={nodes} CPUs={cpus} RealMemory=4000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE
"""


class Slurm:
    def __init__(self, network, home, login, nodes, site=BINDING):
        for program in "slurmctld", "slurmd", "srun":
            needs.program(program)
        self.prefix = [*login.prefix, "env", f"SLURM_CONF={home}/slurm.conf"]
        self.login = login
        names = ",".join(node.name for node in nodes)
        config = (_CONFIG + site).format(home=home, nodes=names, cpus=os.cpu_count())
        (home / "slurm.conf").write_text(config)
        if "GresTypes" in site:
            for number in range(4):
                (home / f"gpu{number}").symlink_to(os.devnull)
            (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-3]\n")
        (home / "plugstack.conf").touch()
        self._home, self._network = home, network
        self._start(login, "slurmctld")
        eventually(lambda: "Running as primary" in self._log("controller"))
        for node in nodes:
            self._start(node, "slurmd")
        eventually(
            lambda: self.run("sinfo", "-h", "-o", "%D %T").split() == [str(len(nodes)), "idle"]
        )

    def run(self, *command):
        return self.login.run("env", f"SLURM_CONF={self._home}/slurm.conf", *command)

    def _log(self, name):
        log = self._home / f"{name}.log"
        return log.read_text() if log.exists() else ""

    def _start(self, host, program):
        daemon = subprocess.Popen(
            [*host.prefix, program, "-D", "-f", self._home / "slurm.conf"],
            env={**os.environ, "SLURM_CONF": str(self._home / "slurm.conf")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._network.cleanup.callback(daemon.wait)
        self._network.cleanup.callback(daemon.kill)
