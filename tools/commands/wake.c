#include "commands/commands.h"
#include "service/move.h"

static const flag flags[] = {MOVE_FLAGS};

static int run(const arguments *args)
{
    return move(args, (dp_order){.kind = DP_ORDER_WAKE});
}

const command wake_command = {
    .name = "wake",
    .summary = "Bring a sleeping process's or group's memory back to the GPU",
    .details =
        "Other programs under --swap make room. If there is none yet, the command says why,\n"
        "and the process comes back by itself when it can. A PID covers its descendants.",
    .operands = "[PID]",
    .max_operands = 1,
    .takes_pid = true,
    .flags = flags,
    .flag_count = MOVE_FLAG_COUNT,
    .run = run,
};
