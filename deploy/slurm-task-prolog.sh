#!/bin/sh
# Caps the GPU memory of all of a job's tasks on a node, together, on each card.
# Copy this file to each node, set the sizes, and name it in slurm.conf:
#   TaskProlog=/etc/slurm/slurm-task-prolog.sh

devpool=devpool # its full path, unless it is in /usr/bin or /usr/local/bin
case ${SLURM_JOB_PARTITION-} in
exclusive) limit=none ;;
*) limit=10G ;;
esac

# The job's cap replaces that of the shell or job that submitted it. Other groups stay.
PATH=/usr/local/bin:/usr/bin:/bin:$PATH
others=$(printf '%s\n' "${DEVPOOL_OUTER_GROUPS-}" | tr ';' '\n' |
    sed -e '1{/^user-/d;/^job-/d;}' | paste -sd ';' -)
groups="job-$SLURM_JOB_ID/gpu=$limit${others:+;$others}"

# The command checks the size, and finds the shim that applies the cap to any CUDA program. A task
# that cannot be capped is not started.
if ! preload=$(DEVPOOL_OUTER_GROUPS=$groups "$devpool" run printenv LD_PRELOAD); then
    echo "print devpool: the task prolog cannot cap this task's GPU memory"
    exit 1
fi
echo "export DEVPOOL_OUTER_GROUPS=$groups"
echo "export LD_PRELOAD=$preload"
echo "export DEVPOOL_CONTEXT_CHARGE=${DEVPOOL_CONTEXT_CHARGE:-measured}"
