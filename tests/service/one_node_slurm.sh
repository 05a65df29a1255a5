#!/bin/sh
# Usage: one_node_slurm.sh FOLDER TASK_PROLOG COMMAND
# Runs COMMAND beside a Slurm of one node. Start it as root in new network, UTS and PID namespaces:
# the daemons then have only loopback, and end with it.
set -eu
[ $$ = 1 ] || exit 2
cd "$1"
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo takes IPv4 to be unconfigured

mkdir state spool
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --force --key-file="$1/munge.key" --socket="$1/munge.socket" --pid-file="$1/munge.pid" \
    --log-file="$1/munge.log" --seed-file="$1/munge.seed"

export SLURM_CONF="$1/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$1/munge.socket
StateSaveLocation=$1/state
SlurmdSpoolDir=$1/spool
SlurmctldPidFile=$1/slurmctld.pid
SlurmdPidFile=$1/slurmd.pid
SlurmctldLogFile=$1/slurmctld.log
SlurmdLogFile=$1/slurmd.log
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
TaskProlog=$2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=shared Nodes=localhost Default=YES
END
slurmctld
slurmd
until [ "$(sinfo --noheader --format=%T)" = idle ]; do sleep 0.1; done
sh -ec "$3"
