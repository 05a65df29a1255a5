#include "commands/commands.h"
#include "service/steer.h"
#include <stdlib.h>

enum {
    OUTPUT,
    TIMEOUT,
    FLAG_COUNT
};

static const flag flags[] = {
    [OUTPUT] = {"output", "FILE", "write to FILE, not to standard output", NULL},
    [TIMEOUT] = {"timeout", "TIME", "how long to wait for the process (default: 1m)", NULL},
};

static devpool_status print(FILE *to, const void *text)
{
    fputs(text, to);
    return DEVPOOL_OK;
}

static int run(const arguments *args)
{
    uint64_t patience_ms = 60000;
    char *text = NULL;
    if (!flag_time(args, TIMEOUT, 1, &patience_ms))
        return EXIT_USAGE;
    devpool_status status = steer_snapshot(args->operands[0], patience_ms, &text);
    if (status == DEVPOOL_OK)
        status = write_result(args->flags[OUTPUT] ? args->flags[OUTPUT] : "-", print, text);
    free(text);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command snapshot_command = {
    .name = "snapshot",
    .summary = "Save a running process's live blocks as JSON",
    .details = "'devpool leaks' and 'devpool report' read the result.",
    .operands = "PID",
    .min_operands = 1,
    .max_operands = 1,
    .takes_pid = true,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
