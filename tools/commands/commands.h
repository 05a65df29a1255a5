/* To add a subcommand, give it a file in this directory, a line here and a line in main.c. */
#ifndef TOOLS_COMMANDS_COMMANDS_H
#define TOOLS_COMMANDS_COMMANDS_H

#include "cli/command.h"

extern const command config_command;
extern const command devices_command;
extern const command replay_command;

#endif
