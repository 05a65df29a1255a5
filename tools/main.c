/* The devpool command: picks a subcommand. */
#include "cli/message.h"
#include "commands/commands.h"
#include <errno.h>
#include <string.h>

const command *const commands[] = {
    &run_command,
    &stats_command,
    &top_command,
    &events_command,
    &limit_command,
    &trim_command,
    &sleep_command,
    &wake_command,
    &snapshot_command,
    &leaks_command,
    &report_command,
    &replay_command,
    &convert_command,
    &plan_command,
    &devices_command,
    &config_command,
    &completion_command,
    &manual_command,
    NULL,
};

static void help(FILE *to)
{
    fputs("Usage: devpool COMMAND [OPTIONS]\n\nA pooled GPU memory allocator.\n\nCommands:\n", to);
    for (const command *const *cmd = commands; *cmd; cmd++)
        fprintf(to, "  %-12s%s\n", (*cmd)->name, (*cmd)->summary);
    fputs("\n'devpool COMMAND --help' describes one; 'devpool --version' gives the version.\n"
          "Exit status: 0 success, 1 out of memory, 2 bad usage or input, 3 any other failure.\n",
          to);
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        help(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("devpool %s\n", devpool_version());
        return EXIT_OK;
    }
    bool wants_help = strcmp(argv[1], "help") == 0 || strcmp(argv[1], "--help") == 0 ||
                      strcmp(argv[1], "-h") == 0;
    if (wants_help && argc == 2) {
        help(stdout);
        return EXIT_OK;
    }

    const char *name = argv[wants_help ? 2 : 1];
    for (const command *const *cmd = commands; *cmd; cmd++) {
        if (strcmp(name, (*cmd)->name) != 0)
            continue;
        if (!wants_help)
            return command_main(*cmd, argc - 1, argv + 1);
        command_help(*cmd, stdout);
        return EXIT_OK;
    }
    return usage_error(NULL, "unknown command '%s'", name);
}

int main(int argc, char **argv)
{
    message_show_log(true);
    int status = dispatch(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        message("cannot write to standard output: %s", strerror(errno));
        return EXIT_FAULT;
    }
    return status;
}
