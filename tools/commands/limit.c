#include "commands/commands.h"
#include "service/steer.h"

static int run(const arguments *args)
{
    const char *text = args->operands[args->operand_count - 1];
    dp_size size;
    const char *problem = *text ? dp_size_parse(text, &size) : "write none to lift the limit";
    if (problem)
        return usage_error(args->command, "the size '%s': %s", text, problem);
    return steer(args, args->operand_count > 1 ? args->operands[0] : NULL,
                 (dp_order){.kind = DP_ORDER_LIMIT, .bytes = size.bytes, .percent = size.percent});
}

const command limit_command = {
    .name = "limit",
    .summary = "Change the limit of a running process or group",
    .details =
        "SIZE is 8G, 512MiB, 50%, bytes or none. Without --device it is set on each card in\n"
        "use. Idle memory above it is given back; live blocks stay.\n\n"
        "  devpool limit 4071 8G\n"
        "  devpool limit --group team --device host 64G",
    .operands = "[PID] SIZE",
    .min_operands = 1,
    .max_operands = 2,
    .takes_pid = true,
    .flags = steer_flags,
    .flag_count = STEER_FLAG_COUNT,
    .run = run,
};
