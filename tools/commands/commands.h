/* To add a subcommand, give it a file in this directory, a line here and a line in main.c. */
#ifndef TOOLS_COMMANDS_COMMANDS_H
#define TOOLS_COMMANDS_COMMANDS_H

#include "cli/command.h"

extern const command completion_command;
extern const command config_command;
extern const command convert_command;
extern const command devices_command;
extern const command events_command;
extern const command leaks_command;
extern const command limit_command;
extern const command manual_command;
extern const command plan_command;
extern const command replay_command;
extern const command report_command;
extern const command run_command;
extern const command sleep_command;
extern const command snapshot_command;
extern const command stats_command;
extern const command top_command;
extern const command trim_command;
extern const command wake_command;

/* All of them, as help lists them, and then NULL. */
extern const command *const commands[];

#endif
