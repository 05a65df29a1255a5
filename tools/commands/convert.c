/* Python reads its own pickles best, so this runs python/convert.py, which is compiled in. The
 * child also takes the fall for a pickle that is made to exhaust its stack or its time. */
#include "cli/message.h"
#include "commands/commands.h"
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

static const unsigned char script[] = {
#include "python/convert.inc"
    0};

enum {
    OUTPUT,
    DEVICE,
    OOM,
    JSON,
    FLAG_COUNT
};

static const flag flags[FLAG_COUNT] = {
    [OUTPUT] = {"output", "FILE", "where to write the trace (default: standard output)", NULL},
    [DEVICE] = {"device", "N", "which of the snapshot's GPUs, if it has several", NULL},
    [OOM] = {"oom", "WHICH", "refused requests to ask for again: last (default), all or none",
             NULL},
    [JSON] = {"json", NULL, "print the counts as JSON; needs --output", NULL},
};

static const char *oom_choice(const char *given)
{
    static const char *const choices[] = {"last", "all", "none"};
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++)
        if (!given || strcasecmp(given, choices[i]) == 0)
            return choices[i];
    return NULL;
}

/* The digits of "1", "gpu:1" or "cuda:1", or NULL. */
static const char *device_number(const char *given)
{
    if (strncasecmp(given, "gpu:", 4) == 0 || strncasecmp(given, "cuda:", 5) == 0)
        given = strchr(given, ':') + 1;
    size_t digits = strspn(given, "0123456789");
    return digits && digits < 6 && !given[digits] ? given : NULL;
}

static int run_script(const char *const *argv)
{
    pid_t child;
    int status;
    signal(SIGCHLD, SIG_DFL);
    int error = posix_spawnp(&child, argv[0], NULL, NULL, (char *const *)argv, environ);
    if (error) {
        message("cannot run %s: %s; convert needs Python 3.8 or newer, which PYTHON may name",
                argv[0], strerror(error));
        return EXIT_FAULT;
    }
    while (waitpid(child, &status, 0) < 0)
        if (errno != EINTR)
            return EXIT_FAULT;
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    if (WTERMSIG(status) == SIGSEGV || WTERMSIG(status) == SIGXCPU) {
        message("the pickle is not a snapshot: it is nested too deeply, or takes too long to read");
        return EXIT_USAGE;
    }
    if (WTERMSIG(status) != SIGPIPE)
        message("the conversion was ended: %s", strsignal(WTERMSIG(status)));
    return EXIT_FAULT;
}

static int run(const arguments *args)
{
    const char *output = args->flags[OUTPUT] ? args->flags[OUTPUT] : "-";
    const char *device = args->flags[DEVICE] ? device_number(args->flags[DEVICE]) : "";
    const char *oom = oom_choice(args->flags[OOM]), *python = getenv("PYTHON");
    if (!device)
        return usage_error(args->command, "--device takes a GPU's number, not '%s'",
                           args->flags[DEVICE]);
    if (!oom)
        return usage_error(args->command, "--oom takes last, all or none, not '%s'",
                           args->flags[OOM]);
    if (!*output || (args->flags[JSON] && strcmp(output, "-") == 0) ||
        (!args->flags[OUTPUT] && isatty(STDOUT_FILENO)))
        return usage_error(args->command, "name the trace's file with --output");
    return run_script((const char *[]){python && *python ? python : "python3", "-I", "-S", "-c",
                                       (const char *)script, args->operands[0], output, device, oom,
                                       args->flags[JSON] ? "json" : "", NULL});
}

const command convert_command = {
    .name = "convert",
    .summary = "Turn a PyTorch memory snapshot into a trace",
    .details = "SNAPSHOT is a file of torch.cuda.memory._dump_snapshot: plain, gzip or xz.\n"
               "Nothing in the pickle is run. Give the trace to replay or report.",
    .operands = "SNAPSHOT",
    .min_operands = 1,
    .max_operands = 1,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
