# shellcheck shell=sh
# Caps the GPU memory of all that a user starts from login shells, together, on each card.
# Copy this file to /etc/profile.d/devpool.sh, and set the sizes.

devpool_command=devpool # its full path, if that is not in every user's PATH
devpool_user=$(id -un 2>/dev/null)
case $devpool_user in
root) devpool_limit= ;; # no cap
# alice | bob) devpool_limit=50% ;;
*) devpool_limit=10G ;;
esac

devpool_group=user-$(printf %.100s "$devpool_user" | LC_ALL=C tr -c 'A-Za-z0-9_.@-' _)
case ";${DEVPOOL_OUTER_GROUPS-}" in
# A shell inside another one has the cap already, and a Slurm job has a cap of its own.
*";$devpool_group/"* | ";job-"*) devpool_limit= ;;
esac
if [ -n "$devpool_limit" ]; then
    devpool_groups="$devpool_group/gpu=$devpool_limit${DEVPOOL_OUTER_GROUPS:+;$DEVPOOL_OUTER_GROUPS}"
    # The command checks the size, and finds the shim that applies the cap to any CUDA program.
    if devpool_preload=$(DEVPOOL_OUTER_GROUPS=$devpool_groups \
        "$devpool_command" run printenv LD_PRELOAD); then
        export DEVPOOL_OUTER_GROUPS="$devpool_groups" LD_PRELOAD="$devpool_preload"
        export DEVPOOL_CONTEXT_CHARGE="${DEVPOOL_CONTEXT_CHARGE:-measured}"
    else
        echo "devpool: this shell has no cap on GPU memory" >&2
    fi
fi
unset devpool_command devpool_user devpool_limit devpool_group devpool_groups devpool_preload
