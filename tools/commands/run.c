#include "commands/commands.h"

static int run(const arguments *args)
{
    (void)args;
    return EXIT_FAULT;
}

const command run_command = {.name = "run", .summary = "Run a CUDA program on the pool", .details = "", .operands = "", .run = run};
