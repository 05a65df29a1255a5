#include "commands/commands.h"
#include "service/move.h"

enum {
    UNTIL_USED = MOVE_FLAG_COUNT,
    FLAG_COUNT
};

static const flag flags[] = {
    MOVE_FLAGS,
    [UNTIL_USED] = {"until-used", NULL, "let it come back by itself, at its next CUDA call", NULL},
};

static int run(const arguments *args)
{
    return move(args, (dp_order){.kind = DP_ORDER_SLEEP, .bytes = args->flags[UNTIL_USED] != NULL});
}

const command sleep_command = {
    .name = "sleep",
    .summary = "Move a running process's or group's GPU memory to the host",
    .details = "The program must have been started with 'devpool run --swap'. Its CUDA calls wait\n"
               "until 'devpool wake'. A PID covers its descendants, so it may be a launcher's.\n\n"
               "  devpool sleep 4071\n"
               "  devpool sleep --group team --until-used",
    .operands = "[PID]",
    .max_operands = 1,
    .takes_pid = true,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
