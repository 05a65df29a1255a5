#include "cli/message.h"
#include "commands/commands.h"
#include "core/options.h"
#include "run/environment.h"
#include <limits.h>
#include <strings.h>
#include <unistd.h>

enum {
    LIMIT,
    GROUP,
    JOB_LIMIT,
    TRACE,
    TORCH,
    SWAP,
    SWAP_EXEMPT,
    TURN,
    OVERFLOW,
    FLAG_COUNT
};

static const flag flags[FLAG_COUNT] = {
    [LIMIT] = {"limit", "SIZE", "the limit on each card, such as 8G or 50%", NULL},
    [GROUP] = {"group", "NAME", "join this group; --limit is then the whole group's", NULL},
    [JOB_LIMIT] = {"job-limit", "SIZE", "this job's own limit on each card, inside its group",
                   NULL},
    [TRACE] = {"trace", "FILE", "record every allocation, for devpool replay", NULL},
    [TORCH] = {"torch", NULL, "make devpool PyTorch's allocator too", NULL},
    [SWAP] = {"swap", NULL, "take turns on a full card with other programs under --swap", NULL},
    [SWAP_EXEMPT] = {"swap-exempt", NULL, "make those programs leave, but never leave for them",
                     NULL},
    [TURN] = {"turn", "TIME", "how long it keeps the card while busy (default: auto)", NULL},
    [OVERFLOW] = {"overflow", "SIZE", "put up to SIZE in host memory rather than run out", NULL},
};

/* By the option and not the flag, since the command may have inherited DEVPOOL_SWAP. */
static devpool_status check_takes_turns(void)
{
    uint64_t mode = dp_option_get(DP_OPTION_SWAP)->number;
    if (mode == DP_SWAP_ON)
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_INVALID, "--turn needs --swap%s",
                   mode == DP_SWAP_EXEMPT ? ": an exempt program keeps the card for good" : "");
}

/* The program takes the command's place, so its process id, signals and status are its own. */
static devpool_status start(const arguments *args)
{
    DP_TRY(set_group_and_limits(args->flags[GROUP], args->flags[LIMIT], args->flags[JOB_LIMIT]));
    if (args->flags[TRACE])
        DP_TRY(set_trace(args->flags[TRACE]));
    if (args->flags[TORCH])
        DP_TRY(set_torch());
    if (args->flags[SWAP] || args->flags[SWAP_EXEMPT])
        DP_TRY(set_swap(args->flags[SWAP_EXEMPT]));
    if (args->flags[TURN])
        DP_TRY(set_variable("DEVPOOL_SWAP_TURN", args->flags[TURN]));
    if (args->flags[OVERFLOW])
        DP_TRY(set_variable("DEVPOOL_OVERFLOW", args->flags[OVERFLOW]));
    DP_TRY(set_preload());
    DP_TRY(dp_options_check());
    if (args->flags[TURN])
        DP_TRY(check_takes_turns());
    execvp(args->operands[0], args->operands);
    return dp_fail(DEVPOOL_ERROR_INVALID, "%s cannot be run: %m", args->operands[0]);
}

static int run(const arguments *args)
{
    const char *group = args->flags[GROUP], *problem;
    for (int i = 0; i < FLAG_COUNT; i++) {
        const char *limit = i == LIMIT || i == JOB_LIMIT ? args->flags[i] : NULL;
        dp_size size = {0};
        if (limit && (problem = *limit ? dp_size_parse(limit, &size) : "write none for no limit"))
            return usage_error(args->command, "--%s '%s': %s", flags[i].name, limit, problem);
        if (size.bytes && size.bytes < DP_MIB)
            message("warning: --%s %s leaves no room on a GPU. A size with no unit is in bytes",
                    flags[i].name, limit);
    }
    if (group && (problem = dp_group_name_problem(group)))
        return usage_error(args->command, "--group '%s': %s", group, problem);
    bool turn_is_auto = args->flags[TURN] && strcasecmp(args->flags[TURN], "auto") == 0;
    if ((!turn_is_auto && !flag_time(args, TURN, 1, &(uint64_t){0})) ||
        !flag_overflow(args, OVERFLOW))
        return EXIT_USAGE;
    return command_failed(start(args));
}

const command run_command = {
    .name = "run",
    .summary = "Run an unmodified CUDA program on the pool, and under a limit",
    .details = "The program and all its children share the limit, and see it as the card's size.\n"
               "Limits that the command inherits still hold.\n"
               "The options end at PROGRAM, and the exit status is the program's.\n\n"
               "  devpool run --limit 8G -- ./simulate input.dat\n"
               "  devpool run --torch --group team --job-limit 8G -- python train.py\n"
               "  devpool run --swap -- python serve.py",
    .operands = "[--] PROGRAM [ARGUMENT...]",
    .min_operands = 1,
    .max_operands = INT_MAX,
    .takes_program = true,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
