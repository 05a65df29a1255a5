/* The environment variables. One table drives parsing, `devpool config`, the reference page and
 * the hints for misspelt names. They are read once, on first use. */
#ifndef DP_CORE_OPTIONS_H
#define DP_CORE_OPTIONS_H

#include "core/size.h"
#include <devpool/status.h>

#define DP_MAX_GPUS 64
#define DP_GROUP_NAME_MAX 100
#define DP_SUBGROUP_NAME_MAX 40
#define DP_WHOLE_GROUP_NAME_MAX (DP_SUBGROUP_NAME_MAX + 1 + DP_GROUP_NAME_MAX)
#define DP_OPTION_TEXT_MAX 1024
#define DP_MAX_FRAMES 128

/* Each kind of context has these options; add one to DP_OPTION_GPU, _CPU or _PINNED. */
enum {
    DP_POLICY,
    DP_RESERVE,
    DP_ROUND_PAGE,
    DP_ROUND_LARGE,
    DP_ROUND_CUTOFF,
    DP_CONTEXT_OPTIONS
};

typedef enum dp_swap_mode {
    DP_SWAP_OFF,
    DP_SWAP_ON,
    DP_SWAP_EXEMPT
} dp_swap_mode;

typedef enum dp_option_id {
    DP_OPTION_GPU_LIMIT,
    DP_OPTION_ONE_GPU_LIMIT, /* one value for each card: see dp_option_of_gpu */
    DP_OPTION_GPU_TOTAL_LIMIT,
    DP_OPTION_HOST_LIMIT,
    DP_OPTION_PINNED_LIMIT,
    DP_OPTION_GROUP,
    DP_OPTION_GROUP_GPU_LIMIT,
    DP_OPTION_GROUP_ONE_GPU_LIMIT, /* one value for each card */
    DP_OPTION_GROUP_HOST_LIMIT,
    DP_OPTION_GROUP_PINNED_LIMIT,
    DP_OPTION_SUBGROUP,
    DP_OPTION_SUBGROUP_GPU_LIMIT,
    DP_OPTION_OUTER_GROUPS,   /* see core/outer.h */
    DP_OPTION_CONTEXT_CHARGE, /* `number` is 1 if the context is to be measured */
    DP_OPTION_WAIT,
    DP_OPTION_OVERFLOW,
    DP_OPTION_SWAP,      /* `number` is a dp_swap_mode */
    DP_OPTION_SWAP_TURN, /* 0 for auto */
    DP_OPTION_DIR,
    DP_OPTION_UNIX_GROUP, /* `number` is its id */
    DP_OPTION_PUBLISH,
    DP_OPTION_TRACE,
    DP_OPTION_TRACE_LINK,
    DP_OPTION_STACKS,
    DP_OPTION_SNAPSHOT,
    DP_OPTION_SNAPSHOT_WHEN,
    DP_OPTION_GPU_BACKING,
    DP_OPTION_GPU_PAGE_SIZE,
    DP_OPTION_STREAM_WAITS,
    DP_OPTION_GPU,
    DP_OPTION_CPU = DP_OPTION_GPU + DP_CONTEXT_OPTIONS,
    DP_OPTION_PINNED = DP_OPTION_CPU + DP_CONTEXT_OPTIONS,
    DP_OPTION_RUNTIME = DP_OPTION_PINNED + DP_CONTEXT_OPTIONS,
    DP_OPTION_SIM_GPUS,
    DP_OPTION_SIM_MEMORY,
    DP_OPTION_SIM_SEED,
    DP_OPTION_GUARD,
    DP_OPTION_TORCH,
    DP_OPTION_TORCH_PINNED,
    DP_OPTION_CACHE_DIR,
    DP_OPTION_LOG,
    DP_OPTION_COUNT
} dp_option_id;

typedef struct dp_option {
    const char *name;     /* "DEVPOOL_GPU_LIMIT" */
    const char *fallback; /* the default, as it would be written */
    const char *takes;    /* the values it takes, such as "pages|segments" or "size or percent" */
    const char *help;
    const char *text;   /* the value in force, as it was written */
    const char *source; /* the variable that gave it, or NULL for the default */
    const char *error;  /* why it cannot be read, or NULL */
    const char *word;   /* of a name or an absolute path; NULL for none */
    dp_size size;       /* of a size */
    uint64_t number;    /* of a number or a switch; a choice's position from 0; milliseconds */
} dp_option;

/* Fails with DEVPOOL_ERROR_CONFIG, naming the variable, if any value cannot be read. The first
 * call logs a warning, with a hint, for each unknown DEVPOOL_ variable. */
devpool_status dp_options_check(void);

const dp_option *dp_option_get(dp_option_id id);

/* One card's value of an option that has <N> in its name, or NULL if that is not set. */
const dp_option *dp_option_numbered(dp_option_id id, int gpu);

static inline const dp_option *dp_option_of_gpu(int gpu)
{
    return dp_option_numbered(DP_OPTION_ONE_GPU_LIMIT, gpu);
}

bool dp_is_group_name(const char *name, size_t longest);

/* Returns NULL, or why `name` cannot be a group's. */
const char *dp_group_name_problem(const char *name);

/* The size of a simulated card, from DEVPOOL_SIM_MEMORY. */
size_t dp_option_sim_memory(int gpu);

/* How many simulated cards there are. */
int dp_option_sim_gpus(void);

#endif
