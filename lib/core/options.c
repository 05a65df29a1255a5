#include "core/options.h"

#include "core/error.h"
#include "core/foreign.h"
#include "core/outer.h"
#include "core/text.h"
#include <grp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* Reads `text`, which is clean and not empty. Returns NULL, or what is wrong. */
typedef const char *parser(dp_option *option, const char *text);

typedef struct entry {
    dp_option option;
    parser *parse;
} entry;

static size_t sim_memory[DP_MAX_GPUS];
static int sim_sizes;

static const char *parse_limit(dp_option *option, const char *text)
{
    return dp_size_parse(text, &option->size);
}

static const char *parse_unit_size(dp_option *option, const char *text, size_t least, size_t most,
                                   const char *range)
{
    const char *problem = dp_size_parse(text, &option->size);
    size_t bytes = option->size.bytes;
    if (!problem && (!dp_is_power2(bytes) || bytes < least || bytes > most))
        return range;
    return problem;
}

static const char *parse_rounding(dp_option *option, const char *text)
{
    return parse_unit_size(option, text, 32, 16 * DP_GIB,
                           "it is not a power of two from 32 to 16G");
}

static const char *parse_page_size(dp_option *option, const char *text)
{
    if (!strcmp(text, "auto"))
        return NULL;
    return parse_unit_size(option, text, 2 * DP_MIB, DP_GIB,
                           "it is not a power of two from 2M to 1G");
}

static const char *parse_whole(const char *text, const char *suffix, uint64_t most, uint64_t *out)
{
    uint64_t n = 0;
    const char *c = text;
    for (; dp_is_digit(*c); c++)
        if (__builtin_mul_overflow(n, 10, &n) || __builtin_add_overflow(n, *c - '0', &n) ||
            n > most)
            return "it is too large";
    if (c == text || (*c && strcmp(c + (*c == ' '), suffix) != 0))
        return "it is not a whole number";
    *out = n;
    return NULL;
}

static const char *parse_number(dp_option *option, const char *text)
{
    return parse_whole(text, "", UINT64_MAX, &option->number);
}

static const char *parse_percent(dp_option *option, const char *text)
{
    return parse_whole(text, "%", 100, &option->number);
}

static const char *parse_gpus(dp_option *option, const char *text)
{
    return strcmp(text, "auto") ? parse_whole(text, "", DP_MAX_GPUS, &option->number) : NULL;
}

/* The position of `word` in a list such as "a|b|c", or -1. */
static int position(const char *list, const char *word)
{
    for (int i = 0; *list; i++) {
        size_t length = strcspn(list, "|");
        if (length == strlen(word) && !strncmp(list, word, length))
            return i;
        list += length + (list[length] == '|');
    }
    return -1;
}

static const char *parse_choice(dp_option *option, const char *text)
{
    int found = position(option->takes, text);
    option->number = found < 0 ? 0 : (uint64_t)found;
    return found < 0 ? "it is not one of the choices" : NULL;
}

static const char *parse_switch(dp_option *option, const char *text)
{
    int found = position("off|on|0|1|no|yes|false|true", text);
    option->number = found > 0 && found % 2;
    return found < 0 ? "it is neither on nor off" : NULL;
}

/* Also takes the words of other programs' logs. */
static const char *parse_log(dp_option *option, const char *text)
{
    static const char *const others[] = {"none|quiet|0|no|false", "err|critical|fatal", "warn",
                                         "debug|trace|verbose|all|on|yes|true"};
    for (option->number = 0; option->number < sizeof others / sizeof *others; option->number++)
        if (position(others[option->number], text) >= 0)
            return NULL;
    return parse_choice(option, text);
}

static const char *parse_sim_memory(dp_option *option, const char *text)
{
    for (sim_sizes = 0; *text; sim_sizes++) {
        char one[64];
        size_t length = strcspn(text, ",;");
        if (sim_sizes == DP_MAX_GPUS || length >= sizeof one)
            return "it is too long";
        snprintf(one, sizeof one, "%.*s", (int)length, text);
        const char *problem = dp_size_parse(one, &option->size);
        if (problem)
            return problem;
        if (option->size.bytes < 2 * DP_MIB || option->size.bytes > 16384 * DP_GIB)
            return "a card holds from 2M to 16T (a comma separates cards)";
        sim_memory[sim_sizes] = option->size.bytes;
        text += length + (text[length] != '\0');
    }
    option->size.bytes = sim_memory[0];
    return NULL;
}

static const char *parse_time(dp_option *option, const char *text)
{
    bool none = position("none|off", text) >= 0;
    return dp_duration_parse(none ? "0" : text, &option->number);
}

static const char *parse_turn(dp_option *option, const char *text)
{
    return parse_time(option, strcmp(text, "auto") ? text : "0");
}

static const char *parse_overflow(dp_option *option, const char *text)
{
    return parse_limit(option, position("off|no|false", text) >= 0 ? "0" : text);
}

static const char *parse_swap(dp_option *option, const char *text)
{
    return parse_switch(option, text) ? parse_choice(option, text) : NULL;
}

static const char *parse_context(dp_option *option, const char *text)
{
    option->size = (dp_size){0, 0};
    if (!strcmp(text, "measured"))
        text = "on";
    return parse_switch(option, text) ? dp_size_parse(text, &option->size) : NULL;
}

static const char *parse_stacks(dp_option *option, const char *text)
{
    if (parse_switch(option, text))
        return parse_whole(text, "", DP_MAX_FRAMES, &option->number);
    option->number *= 32;
    return NULL;
}

/* The rest get their text with its letter case kept. */
static const char *keep_word(dp_option *option, const char *text)
{
    option->word = NULL;
    if (!strcmp(text, "none"))
        return NULL;
    return (option->word = strdup(text)) ? NULL : "there is no memory for it";
}

bool dp_is_group_name(const char *name, size_t longest)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:@+";
    return *name && !name[strspn(name, allowed)] && strlen(name) <= longest;
}

const char *dp_group_name_problem(const char *name)
{
    return dp_is_group_name(name, DP_GROUP_NAME_MAX)
               ? NULL
               : "a group's name is up to 100 letters, digits and _-.:@+";
}

static const char *parse_group(dp_option *option, const char *text)
{
    const char *problem = dp_group_name_problem(text);
    return problem ? problem : keep_word(option, text);
}

static const char *parse_subgroup(dp_option *option, const char *text)
{
    if (!dp_is_group_name(text, DP_SUBGROUP_NAME_MAX))
        return "a subgroup's name is up to 40 letters, digits and _-.:@+";
    return keep_word(option, text);
}

static const char *parse_outer_groups(dp_option *option, const char *text)
{
    const char *problem = strcmp(text, "none") ? dp_outer_groups_parse(text) : NULL;
    return problem ? problem : keep_word(option, text);
}

static const char *parse_unix_group(dp_option *option, const char *text)
{
    if (strcmp(text, "none") != 0 && parse_whole(text, "", UINT32_MAX - 1, &option->number)) {
        struct group entry, *found = NULL;
        char *members = malloc(DP_MIB);
        if (members)
            getgrnam_r(text, &entry, members, DP_MIB, &found);
        free(members);
        if (!found)
            return "there is no such Unix group";
        option->number = entry.gr_gid;
    }
    return keep_word(option, text);
}

/* The program may change its directory later. */
static const char *parse_path(dp_option *option, const char *text)
{
    char directory[2048], path[sizeof directory + 1024];
    free((char *)option->word);
    if (*text == '/' || !strcmp(text, "none") || !getcwd(directory, sizeof directory))
        return keep_word(option, text);
    snprintf(path, sizeof path, "%s/%s", directory, text);
    return keep_word(option, path);
}

/* A file to record to. Nobody who writes "off" or "1" means a file of that name. */
static const char *parse_recording(dp_option *option, const char *text)
{
    char word[8] = "";
    dp_text_clean(text, word, sizeof word);
    if (!strcmp(word, "none") || !parse_switch(option, word))
        text = !option->number                 ? "none"
               : strstr(option->name, "TRACE") ? "devpool.csv"
                                               : "devpool.json";
    return parse_path(option, text);
}

/* clang-format off */
#define OPTION(suffix, fallback_, takes_, parse, help_) \
    {{.name = "DEVPOOL_" suffix, .fallback = (fallback_), .takes = (takes_), .help = (help_)}, parse}

#define LIMIT(suffix, help) OPTION(suffix, "none", "size or percent", parse_limit, help)

#define CONTEXT_OPTIONS(first, kind, what) \
    [(first) + DP_POLICY] = OPTION(kind "_POLICY", "split", "split|page|power2|unpooled", \
        parse_choice, "How " what " pools cache memory."), \
    [(first) + DP_RESERVE] = OPTION(kind "_RESERVE", "0", "percent", parse_percent, \
        "Drop the cache before growth leaves less than this share of the device free."), \
    [(first) + DP_ROUND_PAGE] = OPTION(kind "_ROUND_PAGE", "4K", "power of two", parse_rounding, \
        "The smallest unit of the page and power2 policies."), \
    [(first) + DP_ROUND_LARGE] = OPTION(kind "_ROUND_LARGE", "2M", "power of two", parse_rounding, \
        "The page policy rounds larger requests to multiples of this."), \
    [(first) + DP_ROUND_CUTOFF] = OPTION(kind "_ROUND_CUTOFF", "16M", "power of two", \
        parse_rounding, "The power2 policy rounds larger requests to multiples of this.")

static entry table[DP_OPTION_COUNT] = {
    [DP_OPTION_GPU_LIMIT] = LIMIT("GPU_LIMIT", "The limit on each GPU and simulated card."),
    [DP_OPTION_ONE_GPU_LIMIT] = LIMIT("GPU<N>_LIMIT",
        "The limit on card N, as the process numbers it. Wins over DEVPOOL_GPU_LIMIT."),
    [DP_OPTION_GPU_TOTAL_LIMIT] = LIMIT("GPU_TOTAL_LIMIT", "The limit on all cards together."),
    [DP_OPTION_HOST_LIMIT] = LIMIT("HOST_LIMIT", "The limit on host memory, pinned included."),
    [DP_OPTION_PINNED_LIMIT] = LIMIT("PINNED_LIMIT", "The limit on pinned memory."),
    [DP_OPTION_GROUP] = OPTION("GROUP", "none", "name", parse_group,
        "Processes that give the same name share the group's limits, on top of their own."),
    [DP_OPTION_GROUP_GPU_LIMIT] = LIMIT("GROUP_GPU_LIMIT", "The group's limit on each card."),
    [DP_OPTION_GROUP_ONE_GPU_LIMIT] = LIMIT("GROUP_GPU<N>_LIMIT",
        "The group's limit on the card that this process numbers N."),
    [DP_OPTION_GROUP_HOST_LIMIT] = LIMIT("GROUP_HOST_LIMIT",
        "The group's limit on host memory, pinned included."),
    [DP_OPTION_GROUP_PINNED_LIMIT] = LIMIT("GROUP_PINNED_LIMIT",
        "The group's limit on pinned memory."),
    [DP_OPTION_SUBGROUP] = OPTION("SUBGROUP", "none", "name", parse_subgroup,
        "Members of the group that give the same name share a further limit."),
    [DP_OPTION_SUBGROUP_GPU_LIMIT] = LIMIT("SUBGROUP_GPU_LIMIT",
        "The subgroup's limit on each card."),
    [DP_OPTION_OUTER_GROUPS] = OPTION("OUTER_GROUPS", "none", "NAME/gpu=SIZE/host=SIZE;...",
        parse_outer_groups, "Further groups and their limits, which hold whatever DEVPOOL_GROUP is."),
    [DP_OPTION_CONTEXT_CHARGE] = OPTION("CONTEXT_CHARGE", "off", "off, measured or size",
        parse_context, "Count the process's CUDA context against the limits of each card it uses."),
    [DP_OPTION_WAIT] = OPTION("WAIT", "0", "time, such as 500ms or 30s", parse_time,
        "How long an allocation waits for memory before it fails."),
    [DP_OPTION_OVERFLOW] = OPTION("OVERFLOW", "off", "off, size or percent", parse_overflow,
        "How much host memory GPU blocks may take that would otherwise be refused. A percentage is "
        "of the host's memory."),
    [DP_OPTION_SWAP] = OPTION("SWAP", "off", "off|on|exempt", parse_swap,
        "Set by devpool run --swap. An exempt process makes others leave the card, but stays itself."),
    [DP_OPTION_SWAP_TURN] = OPTION("SWAP_TURN", "auto", "auto or time, such as 30s", parse_turn,
        "How long a busy process under --swap keeps the card while others wait."),
    [DP_OPTION_DIR] = OPTION("DIR", "/dev/shm", "directory", parse_path,
        "Where groups and published statistics are kept."),
    [DP_OPTION_UNIX_GROUP] = OPTION("UNIX_GROUP", "none", "name or number", parse_unix_group,
        "Share the group and the statistics with the users of this Unix group."),
    [DP_OPTION_PUBLISH] = OPTION("PUBLISH", "on", "on|off", parse_switch,
        "Whether the devpool command can see and steer the process, and its events are logged."),
    [DP_OPTION_TRACE] = OPTION("TRACE", "none", "file, on or off", parse_recording,
        "Record every call as RMM's CSV. job.csv gives job.PID.DEVICE.csv; on means devpool.csv."),
    [DP_OPTION_TRACE_LINK] = OPTION("TRACE_LINK", "off", "on|off", parse_switch,
        "Make job.csv itself, if it does not exist, a link to the first trace of a card."),
    [DP_OPTION_STACKS] = OPTION("STACKS", "off", "on, off or frames from 2 to 128", parse_stacks,
        "Record a call stack for each allocation; on keeps 32 frames."),
    [DP_OPTION_SNAPSHOT] = OPTION("SNAPSHOT", "none", "file, on or off", parse_recording,
        "Write snapshots of the live blocks. job.json gives job.PID.exit.json and job.PID.oom.json; "
        "on means devpool.json."),
    [DP_OPTION_SNAPSHOT_WHEN] = OPTION("SNAPSHOT_WHEN", "both", "both|exit|oom", parse_choice,
        "Whether that happens at exit, when memory runs out, or both."),
    [DP_OPTION_GPU_BACKING] = OPTION("GPU_BACKING", "pages", "pages|segments", parse_choice,
        "Where GPU memory comes from. Segments are safe for CUDA-aware MPI and legacy IPC."),
    [DP_OPTION_GPU_PAGE_SIZE] = OPTION("GPU_PAGE_SIZE", "auto", "auto or power of two",
        parse_page_size, "One size for all GPU pages. Larger ones map faster and fit less tightly."),
    [DP_OPTION_STREAM_WAITS] = OPTION("STREAM_WAITS", "on", "on|off", parse_switch,
        "Whether a stream may be made to wait for another stream's free blocks. That happens only "
        "when memory is short."),
    CONTEXT_OPTIONS(DP_OPTION_GPU, "GPU", "GPU"),
    CONTEXT_OPTIONS(DP_OPTION_CPU, "CPU", "CPU"),
    CONTEXT_OPTIONS(DP_OPTION_PINNED, "PINNED", "pinned"),
    [DP_OPTION_RUNTIME] = OPTION("RUNTIME", "gpu", "gpu|sim", parse_choice,
        "The cards behind the cudaMalloc-style calls and pinned memory."),
    [DP_OPTION_SIM_GPUS] = OPTION("SIM_CARDS", "auto", "auto or number up to 64", parse_gpus,
        "How many simulated cards there are; by default one for each size in DEVPOOL_SIM_MEMORY."),
    [DP_OPTION_SIM_MEMORY] = OPTION("SIM_MEMORY", "80G", "sizes, separated by commas",
        parse_sim_memory, "The size of each simulated card. The last one repeats."),
    [DP_OPTION_SIM_SEED] = OPTION("SIM_SEED", "1", "number", parse_number,
        "Seeds the order in which simulated streams run."),
    [DP_OPTION_GUARD] = OPTION("GUARD", "off", "on|off", parse_switch,
        "For debugging: put guard bytes around blocks, and poison freed ones."),
    [DP_OPTION_TORCH] = OPTION("TORCH", "off", "on|off", parse_switch,
        "Set by devpool run --torch: Python processes make devpool PyTorch's allocator."),
    [DP_OPTION_TORCH_PINNED] = OPTION("TORCH_PINNED", "off", "on|off", parse_switch,
        "Where devpool is PyTorch's allocator, it also serves PyTorch's pinned host memory."),
    [DP_OPTION_CACHE_DIR] = OPTION("CACHE_DIR", "none", "directory", parse_path,
        "Where the PyTorch adapter is built, in place of ~/.cache/devpool."),
    [DP_OPTION_LOG] = OPTION("LOG", "warning", "off|error|warning|info", parse_log,
        "Which messages reach the log hook. warn means warning, and debug means info."),
};
/* clang-format on */

/* The options that have <N> in their names. */
static struct {
    dp_option_id id;
    dp_option gpus[DP_MAX_GPUS];
    char names[DP_MAX_GPUS][32];
} numbered[] = {{.id = DP_OPTION_ONE_GPU_LIMIT}, {.id = DP_OPTION_GROUP_ONE_GPU_LIMIT}};
enum {
    NUMBERED = sizeof numbered / sizeof *numbered
};

static char first_error[DP_MESSAGE_MAX];
static pthread_once_t once = PTHREAD_ONCE_INIT;

/* The environment may change later, so what is shown of it is copied. */
static const char *keep(const char *text, const char *otherwise)
{
    char *copy = strndup(text, DP_OPTION_TEXT_MAX);
    return copy ? copy : otherwise;
}

static const char *read_value(dp_option *option, parser *parse, const char *text)
{
    char clean[DP_OPTION_TEXT_MAX];
    bool keeps_case = parse == parse_path || parse == parse_group || parse == parse_subgroup ||
                      parse == parse_unix_group || parse == parse_outer_groups ||
                      parse == parse_recording;
    if (!(keeps_case ? dp_text_trim : dp_text_clean)(text, clean, sizeof clean))
        return "it is too long";
    return *clean ? parse(option, clean) : NULL;
}

/* For an option that is set: why it means nothing, or NULL. */
static const char *missing_name(dp_option_id id)
{
    if (id >= DP_OPTION_GROUP_GPU_LIMIT && id <= DP_OPTION_SUBGROUP &&
        !table[DP_OPTION_GROUP].option.word)
        return "DEVPOOL_GROUP must name the group";
    if (id == DP_OPTION_SUBGROUP_GPU_LIMIT && !table[DP_OPTION_SUBGROUP].option.word)
        return "DEVPOOL_SUBGROUP must name the subgroup";
    return NULL;
}

/* `gpu` is -1 for an option that is not numbered. */
static void load_option(dp_option *option, dp_option_id id, int gpu)
{
    read_value(option, table[id].parse, option->fallback);
    option->text = option->fallback;

    dp_setting given = {.text = secure_getenv(option->name), .takes = option->takes};
    bool is_ours = given.text && (*given.text || id != DP_OPTION_GROUP);
    if (!is_ours && !dp_foreign_setting(id, gpu, &given))
        return;
    option->source = is_ours ? option->name : keep(given.source, "?");
    option->text = keep(given.text, "?");
    option->error = given.error ? given.error : read_value(option, table[id].parse, given.text);
    if (!option->error && (option->size.bytes || option->size.percent > 0 || option->word))
        option->error = missing_name(id);
    if (option->error && !*first_error)
        snprintf(first_error, sizeof first_error, "%s=\"%.64s\" cannot be read: %s (it takes: %s)",
                 option->source, given.text, option->error, given.takes);
}

static const char *nearest_name(const char *name, unsigned *distance)
{
    const char *best = NULL;
    *distance = ~0u;
    for (int i = 0; i < DP_OPTION_COUNT + NUMBERED * DP_MAX_GPUS; i++) {
        int n = i - DP_OPTION_COUNT;
        const char *known =
            n < 0 ? table[i].option.name : numbered[n / DP_MAX_GPUS].names[n % DP_MAX_GPUS];
        unsigned d = dp_text_distance(name, known);
        if (d < *distance && !strchr(known, '<')) {
            *distance = d;
            best = known;
        }
    }
    return best;
}

/* Spelling is a poor guide to which limit was meant: DEVPOOL_CPU_LIMIT is one letter from the
 * GPU's. */
static const char *limit_meant(const char *name)
{
    char copy[64] = "", *rest = copy;
    bool is_limit = false, on_host = false, of_group = false;
    dp_text_clean(name, copy, sizeof copy);
    while (rest) {
        const char *word = strsep(&rest, "_");
        if (position("limit|max|cap", word) >= 0)
            is_limit = true;
        else if (position("cpu|host|ram", word) >= 0)
            on_host = true;
        else if (!strcmp(word, "group"))
            of_group = true;
        else if (position("devpool|gpu|cuda|device|vram|mem|memory|bytes|size", word) < 0)
            return NULL;
    }
    dp_option_id own = on_host ? DP_OPTION_HOST_LIMIT : DP_OPTION_GPU_LIMIT;
    dp_option_id shared = on_host ? DP_OPTION_GROUP_HOST_LIMIT : DP_OPTION_GROUP_GPU_LIMIT;
    return is_limit ? table[of_group ? shared : own].option.name : NULL;
}

static void hint_at_unknown_names(void)
{
    for (char **variable = environ; variable && *variable; variable++) {
        if (strncasecmp(*variable, "DEVPOOL_", 8) != 0)
            continue;
        char name[64];
        unsigned distance;
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        const char *best = nearest_name(name, &distance), *limit = limit_meant(name);
        if (!strcmp(name, best))
            continue;
        if (limit || distance <= 7)
            dp_log(DEVPOOL_LOG_WARNING, "%s is not a devpool variable; did you mean %s?", name,
                   limit ? limit : best);
        else
            dp_log(DEVPOOL_LOG_WARNING, "%s is not a devpool variable; `devpool config` lists them",
                   name);
    }
}

static void load(void)
{
    for (int i = 0; i < DP_OPTION_COUNT; i++)
        load_option(&table[i].option, i, -1);
    for (int i = 0; i < NUMBERED; i++) {
        const dp_option *model = &table[numbered[i].id].option;
        for (int gpu = 0; gpu < DP_MAX_GPUS; gpu++) {
            char *name = numbered[i].names[gpu];
            snprintf(name, sizeof *numbered[i].names, "%.*s%d_LIMIT",
                     (int)strcspn(model->name, "<"), model->name, gpu);
            numbered[i].gpus[gpu] = *model;
            numbered[i].gpus[gpu].name = name;
            load_option(&numbered[i].gpus[gpu], numbered[i].id, gpu);
        }
    }
    if (!table[DP_OPTION_LOG].option.error)
        dp_log_set_level((int)table[DP_OPTION_LOG].option.number);
    hint_at_unknown_names();
}

devpool_status dp_options_check(void)
{
    pthread_once(&once, load);
    return *first_error ? dp_fail(DEVPOOL_ERROR_CONFIG, "%s", first_error) : DEVPOOL_OK;
}

const dp_option *dp_option_get(dp_option_id id)
{
    pthread_once(&once, load);
    return &table[id].option;
}

const dp_option *dp_option_numbered(dp_option_id id, int gpu)
{
    pthread_once(&once, load);
    for (int i = 0; i < NUMBERED && gpu >= 0 && gpu < DP_MAX_GPUS; i++)
        if (numbered[i].id == id && numbered[i].gpus[gpu].source)
            return &numbered[i].gpus[gpu];
    return NULL;
}

size_t dp_option_sim_memory(int gpu)
{
    pthread_once(&once, load);
    return sim_sizes ? sim_memory[gpu < sim_sizes ? gpu : sim_sizes - 1] : 0;
}

int dp_option_sim_gpus(void)
{
    int asked = (int)dp_option_get(DP_OPTION_SIM_GPUS)->number;
    return asked ? asked : sim_sizes;
}
