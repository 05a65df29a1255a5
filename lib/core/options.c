#include "core/options.h"

#include "core/error.h"
#include "core/text.h"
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

static size_t sim_memory[DP_MAX_CARDS];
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

static const char *parse_cards(dp_option *option, const char *text)
{
    return strcmp(text, "auto") ? parse_whole(text, "", DP_MAX_CARDS, &option->number) : NULL;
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

static const char *parse_sim_memory(dp_option *option, const char *text)
{
    for (sim_sizes = 0; *text; sim_sizes++) {
        char one[64];
        size_t length = strcspn(text, ",;");
        if (sim_sizes == DP_MAX_CARDS || length >= sizeof one)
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
    [DP_OPTION_CARD_LIMIT] = LIMIT("GPU<N>_LIMIT",
        "The limit on card N, as the process numbers it. Wins over DEVPOOL_GPU_LIMIT."),
    [DP_OPTION_GPU_TOTAL_LIMIT] = LIMIT("GPU_TOTAL_LIMIT", "The limit on all cards together."),
    [DP_OPTION_HOST_LIMIT] = LIMIT("HOST_LIMIT", "The limit on host memory, pinned included."),
    [DP_OPTION_PINNED_LIMIT] = LIMIT("PINNED_LIMIT", "The limit on pinned memory."),
    [DP_OPTION_GPU_BACKING] = OPTION("GPU_BACKING", "pages", "pages|segments", parse_choice,
        "Where GPU memory comes from. Segments are safe for CUDA-aware MPI and legacy IPC."),
    [DP_OPTION_GPU_PAGE_SIZE] = OPTION("GPU_PAGE_SIZE", "auto", "auto or power of two",
        parse_page_size, "One size for all GPU pages. Larger ones map faster and fit less tightly."),
    [DP_OPTION_STREAM_WAITS] = OPTION("STREAM_WAITS", "on", "on|off", parse_switch,
        "Whether a stream may be made to wait for another stream's free blocks."),
    CONTEXT_OPTIONS(DP_OPTION_GPU, "GPU", "GPU"),
    CONTEXT_OPTIONS(DP_OPTION_CPU, "CPU", "CPU"),
    CONTEXT_OPTIONS(DP_OPTION_PINNED, "PINNED", "pinned"),
    [DP_OPTION_RUNTIME] = OPTION("RUNTIME", "gpu", "gpu|sim", parse_choice,
        "The cards behind the cudaMalloc-style calls and pinned memory."),
    [DP_OPTION_SIM_CARDS] = OPTION("SIM_CARDS", "auto", "auto or number up to 64", parse_cards,
        "How many simulated cards there are; by default one for each size in DEVPOOL_SIM_MEMORY."),
    [DP_OPTION_SIM_MEMORY] = OPTION("SIM_MEMORY", "80G", "sizes, separated by commas",
        parse_sim_memory, "The size of each simulated card. The last one repeats."),
    [DP_OPTION_SIM_SEED] = OPTION("SIM_SEED", "1", "number", parse_number,
        "Seeds the order in which simulated streams run."),
    [DP_OPTION_LOG] = OPTION("LOG", "warning", "off|error|warning|info", parse_choice,
        "Which messages reach the log hook."),
};
/* clang-format on */

static dp_option card_limits[DP_MAX_CARDS];
static char card_names[DP_MAX_CARDS][32];
static char first_error[DP_MESSAGE_MAX];
static pthread_once_t once = PTHREAD_ONCE_INIT;

/* The environment may change later, so what is shown of it is copied. */
static const char *keep(const char *text, const char *otherwise)
{
    char *copy = strndup(text, 256);
    return copy ? copy : otherwise;
}

static void load_option(dp_option *option, parser *parse)
{
    char clean[1024];
    dp_text_clean(option->fallback, clean, sizeof clean);
    parse(option, clean);
    option->text = option->fallback;

    const char *text = getenv(option->name);
    if (!text)
        return;
    option->source = option->name;
    option->text = keep(text, "?");
    if (!dp_text_clean(text, clean, sizeof clean))
        option->error = "it is too long";
    else if (*clean)
        option->error = parse(option, clean);
    if (option->error && !*first_error)
        snprintf(first_error, sizeof first_error, "%s=\"%.64s\" cannot be read: %s (it takes: %s)",
                 option->name, text, option->error, option->takes);
}

static const char *nearest_name(const char *name, unsigned *distance)
{
    const char *best = NULL;
    *distance = ~0u;
    for (int i = 0; i < DP_OPTION_COUNT + DP_MAX_CARDS; i++) {
        const char *known =
            i < DP_OPTION_COUNT ? table[i].option.name : card_names[i - DP_OPTION_COUNT];
        unsigned d = dp_text_distance(name, known);
        if (d < *distance && i != DP_OPTION_CARD_LIMIT) {
            *distance = d;
            best = known;
        }
    }
    return best;
}

static void hint_at_unknown_names(void)
{
    for (char **variable = environ; variable && *variable; variable++) {
        if (strncasecmp(*variable, "DEVPOOL_", 8) != 0)
            continue;
        char name[64];
        unsigned distance;
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*variable, "="), *variable);
        const char *best = nearest_name(name, &distance);
        if (!strcmp(name, best))
            continue;
        if (distance <= 7)
            dp_log(DEVPOOL_LOG_WARNING, "%s is not a devpool variable; did you mean %s?", name,
                   best);
        else
            dp_log(DEVPOOL_LOG_WARNING, "%s is not a devpool variable; `devpool config` lists them",
                   name);
    }
}

static void load(void)
{
    for (int card = 0; card < DP_MAX_CARDS; card++) {
        snprintf(card_names[card], sizeof card_names[card], "DEVPOOL_GPU%d_LIMIT", card);
        card_limits[card] = table[DP_OPTION_CARD_LIMIT].option;
        card_limits[card].name = card_names[card];
        load_option(&card_limits[card], parse_limit);
    }
    for (int i = 0; i < DP_OPTION_COUNT; i++)
        load_option(&table[i].option, table[i].parse);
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

const dp_option *dp_option_of_card(int card)
{
    pthread_once(&once, load);
    return card >= 0 && card < DP_MAX_CARDS && card_limits[card].source ? &card_limits[card] : NULL;
}

size_t dp_option_sim_memory(int card)
{
    pthread_once(&once, load);
    return sim_sizes ? sim_memory[card < sim_sizes ? card : sim_sizes - 1] : 0;
}

int dp_option_sim_cards(void)
{
    int asked = (int)dp_option_get(DP_OPTION_SIM_CARDS)->number;
    return asked ? asked : sim_sizes;
}
