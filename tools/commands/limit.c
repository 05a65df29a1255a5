#include "commands/commands.h"
#include "service/steer.h"
#include <string.h>

/* A PID, or the id that `stats --json` gives: PID.RANDOM. */
static bool is_process(const char *text)
{
    const char *rest = text + strspn(text, "0123456789");
    return rest > text && (!*rest || (*rest == '.' && strlen(rest) == strlen(".1234abcd")));
}

static int run(const arguments *args)
{
    const char *text = args->operands[args->operand_count - 1];
    dp_size size;
    if (args->operand_count == 1 && !args->flags[STEER_GROUP] && is_process(text))
        return usage_error(args->command, "the size is missing, as in 'devpool limit %s 8G'", text);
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
