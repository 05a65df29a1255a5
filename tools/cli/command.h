/* Subcommands. Each is described by a table, which drives both parsing and help. */
#ifndef TOOLS_CLI_COMMAND_H
#define TOOLS_CLI_COMMAND_H

#include "core/error.h"
#include "observe/output.h"
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* Scripts depend on these. */
enum {
    EXIT_OK = 0,
    EXIT_NO_MEMORY = 1,
    EXIT_USAGE = 2, /* or bad input */
    EXIT_FAULT = 3  /* the driver or the system failed, or a check found damage */
};

#define MAX_FLAGS 32

typedef struct flag {
    const char *name;  /* without its dashes */
    const char *value; /* what help calls its value; NULL for a switch */
    const char *help;
    const char *implied; /* if set, the value may be left out and is then this */
} flag;

struct command;

typedef struct arguments {
    const struct command *command;
    const char *flags[MAX_FLAGS]; /* by position in the table; NULL if absent, "" for a switch */
    char **operands;
    int operand_count;
} arguments;

typedef struct command {
    const char *name;
    const char *summary;
    const char *details;
    const char *operands; /* as help shows them, or NULL */
    int min_operands;
    int max_operands;
    const flag *flags;
    int flag_count;
    bool takes_pid;                    /* for completion: its first operand is a process */
    bool takes_program;                /* its operands are a command line, and end the options */
    int (*run)(const arguments *args); /* gives the exit status */
} command;

/* Parses a command line whose first word is the subcommand, and runs it. */
int command_main(const command *cmd, int argc, char **argv);

void command_help(const command *cmd, FILE *to);

/* Prints the message and where to find help. */
void command_complain(const command *cmd, const char *format, ...) DP_PRINTF(2);
#define usage_error(cmd, ...) (command_complain(cmd, __VA_ARGS__), EXIT_USAGE)

/* Reads a flag's whole number, leaving `value` alone if the flag is absent. Complains and returns
 * false if it is bad. */
bool flag_number(const arguments *args, int index, uint64_t min, uint64_t max, uint64_t *value);

/* The same for a time such as "500ms" or "15s", of at least `min` milliseconds. */
bool flag_time(const arguments *args, int index, uint64_t min, uint64_t *milliseconds);

/* Checks a flag that stands for DEVPOOL_OVERFLOW. */
bool flag_overflow(const arguments *args, int index);

/* Writes a command's result to a file as dp_output_write does, or for "-" to standard output. */
devpool_status write_result(const char *path, dp_printer *print, const void *arg);

/* Prints the last error, and gives the exit status for `status`. */
int command_failed(devpool_status status);

#endif
