#include "commands/commands.h"

static int run(const arguments *args)
{
    (void)args;
    return EXIT_FAULT;
}

const command plan_command = {.name = "plan", .summary = "Plan the offsets of buffers ahead of time", .details = "", .operands = "", .run = run};
