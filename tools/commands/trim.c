#include "commands/commands.h"
#include "service/steer.h"

static int run(const arguments *args)
{
    return steer(args, args->operand_count ? args->operands[0] : NULL,
                 (dp_order){.kind = DP_ORDER_TRIM});
}

const command trim_command = {
    .name = "trim",
    .summary = "Make a running process or group give back its idle memory",
    .details = "The process need not be making any calls.",
    .operands = "[PID]",
    .max_operands = 1,
    .takes_pid = true,
    .flags = steer_flags,
    .flag_count = STEER_FLAG_COUNT,
    .run = run,
};
