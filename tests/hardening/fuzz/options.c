/* The environment, one variable a line: devpool's own and other programs'. */
#include "core/text.h"
#include "fuzz.h"
#include <grp.h>

/* Made-up names are not looked up in the machine's directory of groups. */
#define getgrnam_r(name, entry, buffer, size, found) ((void)(entry), (void)(found))

/* Looking for the nearest name would take nearly all the time. The target for sizes covers it. */
#define dp_text_distance(a, b) (strcmp(a, b) ? (unsigned)strlen(a) : 0)

/* A process reads its options once, so their statics must be reached to do it again. */
#include "core/options.c" /* NOLINT(bugprone-suspicious-include) */

/* What the options keep is meant to last as long as the process. */
__attribute__((weak, visibility("default"))) void __lsan_disable(void);

static void drop_message(void *arg, devpool_log_level level, const char *message)
{
    (void)arg;
    (void)level;
    REQUIRE(!strpbrk(message, "\33\r\n"));
}

static void check_values(void)
{
    for (int id = 0; id < DP_OPTION_COUNT; id++) {
        const dp_option *option = dp_option_get(id);
        REQUIRE(!option->error && option->text && option->size.percent <= 100);
    }
    REQUIRE(dp_option_sim_gpus() >= 1 && dp_option_sim_gpus() <= DP_MAX_GPUS);
    REQUIRE(dp_option_sim_memory(DP_MAX_GPUS - 1) >= 2 * DP_MIB);
    REQUIRE(dp_option_get(DP_OPTION_STACKS)->number <= DP_MAX_FRAMES);
    for (int kind = DP_OPTION_GPU; kind <= DP_OPTION_PINNED; kind += DP_CONTEXT_OPTIONS) {
        REQUIRE(dp_option_get(kind + DP_POLICY)->number < 4);
        REQUIRE(dp_option_get(kind + DP_RESERVE)->number <= 100);
        for (int unit = DP_ROUND_PAGE; unit <= DP_ROUND_CUTOFF; unit++)
            REQUIRE(dp_is_power2(dp_option_get(kind + unit)->size.bytes));
    }
    const char *group = dp_option_get(DP_OPTION_GROUP)->word;
    REQUIRE(!group || !dp_group_name_problem(group));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static entry pristine[DP_OPTION_COUNT];
    if (!pristine->parse) {
        memcpy(pristine, table, sizeof table);
        devpool_set_log_hook(drop_message, NULL);
        if (__lsan_disable)
            __lsan_disable();
    }
    char *text = fuzz_text(data, size), *rest = text, *variables[9] = {0}, **real = environ;
    for (size_t i = 0; rest && i + 1 < sizeof variables / sizeof *variables; i++)
        variables[i] = strsep(&rest, "\n");
    memcpy(table, pristine, sizeof table);
    once = (pthread_once_t)PTHREAD_ONCE_INIT;
    *first_error = '\0';

    environ = variables;
    devpool_status status = dp_options_check();
    environ = real;
    free(text);
    if (status == DEVPOOL_OK)
        check_values();
    else
        fuzz_check_error();
    return 0;
}
