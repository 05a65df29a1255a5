#include "core/foreign.h"

#include "core/error.h"
#include "core/text.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HAMI_LIMIT "CUDA_DEVICE_MEMORY_LIMIT"

/* Whether the variable is set, and not empty. */
DP_PRINTF(2) static bool look_up(dp_setting *setting, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(setting->source, sizeof setting->source, format, args);
    va_end(args);
    setting->text = secure_getenv(setting->source);
    return setting->text && *setting->text;
}

static bool means(dp_setting *setting, const char *text)
{
    setting->text = text;
    return true;
}

static bool from_libnd4j(dp_setting *setting, const char *kind)
{
    char clean[64];
    dp_size size;
    if (!look_up(setting, "SD_MAX_%s_BYTES", kind))
        return false;
    bool negative = dp_text_clean(setting->text, clean, sizeof clean) && *clean == '-' &&
                    dp_is_digit(clean[1]) && !dp_size_parse(clean + 1, &size);
    return !negative || means(setting, "none");
}

static bool has_own_limit(int gpu)
{
    char name[32];
    snprintf(name, sizeof name, "DEVPOOL_GPU%d_LIMIT", gpu);
    return secure_getenv("DEVPOOL_GPU_LIMIT") || secure_getenv("DEVPOOL_GROUP_GPU_LIMIT") ||
           (gpu >= 0 && secure_getenv(name));
}

static bool from_hami(dp_setting *setting, int gpu)
{
    dp_size size;
    if (has_own_limit(gpu))
        return false;
    if (gpu < 0)
        return look_up(setting, HAMI_LIMIT);
    return look_up(setting, HAMI_LIMIT "_%d", gpu) &&
           (dp_size_parse(setting->text, &size) || size.bytes || size.percent > 0);
}

/* A card that has a DEVPOOL_ limit is taken out from under HAMi's limit for all cards. */
static bool from_hami_for_gpu(dp_setting *setting, int gpu)
{
    if (gpu < 0)
        return false;
    if (!has_own_limit(gpu) || !from_hami(setting, -1))
        return from_hami(setting, gpu);
    return look_up(setting, "DEVPOOL_GPU%d_LIMIT", gpu) && means(setting, "none");
}

static bool under_hami(dp_setting *setting)
{
    bool found = from_hami(setting, -1);
    for (int gpu = 0; !found && gpu < DP_MAX_GPUS; gpu++)
        found = !has_own_limit(gpu) && look_up(setting, HAMI_LIMIT "_%d", gpu);
    return found;
}

static bool mxnet_page(dp_setting *setting, const char *kind)
{
    return look_up(setting, "MXNET_%s_MEM_POOL_PAGE_SIZE", kind) ||
           look_up(setting, "MXNET_%s_POOL_PAGE_SIZE", kind);
}

static bool mxnet_large(dp_setting *setting, const char *kind)
{
    return look_up(setting, "MXNET_%s_MEM_LARGE_ALLOC_ROUND_SIZE", kind);
}

/* Naive is MXNet's default, so its sizes alone choose it. */
static bool mxnet_policy(dp_setting *setting, const char *kind)
{
    static const char *const types[][2] = {
        {"naive", "page"}, {"round", "power2"}, {"unpooled", "unpooled"}};
    char clean[16] = "";
    if (!look_up(setting, "MXNET_%s_MEM_POOL_TYPE", kind))
        return (mxnet_page(setting, kind) || mxnet_large(setting, kind)) && means(setting, "page");
    dp_text_clean(setting->text, clean, sizeof clean);
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (!strcmp(clean, types[i][0]))
            return means(setting, types[i][1]);
    setting->error = "it is not one of the choices";
    setting->takes = "Naive|Round|Unpooled";
    return true;
}

static bool mxnet_cutoff(dp_setting *setting, const char *kind)
{
    char clean[8] = "", *end;
    if (!look_up(setting, "MXNET_%s_MEM_POOL_ROUND_LINEAR_CUTOFF", kind))
        return false;
    dp_text_clean(setting->text, clean, sizeof clean);
    long power = strtol(clean, &end, 10);
    if (*end || power < 20 || power > 34) {
        setting->error = "it is not a whole number from 20 to 34";
        setting->takes = "an exponent of two";
        return true;
    }
    snprintf(setting->buffer, sizeof setting->buffer, "%luM", 1ul << (power - 20));
    return means(setting, setting->buffer);
}

static bool from_mxnet(dp_setting *setting, const char *kind, int option)
{
    dp_setting policy;
    switch (option) {
    case DP_POLICY:
        return mxnet_policy(setting, kind);
    case DP_RESERVE:
        if (look_up(setting, "MXNET_%s_MEM_POOL_RESERVE", kind))
            return true;
        return mxnet_policy(&policy, kind) && look_up(setting, "%s", policy.source) &&
               means(setting, "5");
    case DP_ROUND_PAGE:
        return mxnet_page(setting, kind);
    case DP_ROUND_LARGE:
        return mxnet_large(setting, kind);
    default:
        return mxnet_cutoff(setting, kind);
    }
}

bool dp_foreign_setting(dp_option_id id, int gpu, dp_setting *setting)
{
    static const char *const kinds[] = {"GPU", "CPU", "CPU_PINNED"};
    int n = (int)id - DP_OPTION_GPU;
    if (n >= 0 && n < 3 * DP_CONTEXT_OPTIONS)
        return from_mxnet(setting, kinds[n / DP_CONTEXT_OPTIONS], n % DP_CONTEXT_OPTIONS);
    switch (id) {
    case DP_OPTION_GPU_LIMIT:
        return from_libnd4j(setting, "DEVICE");
    case DP_OPTION_GPU_TOTAL_LIMIT:
        return from_libnd4j(setting, "SPECIAL");
    case DP_OPTION_HOST_LIMIT:
        return from_libnd4j(setting, "PRIMARY");
    case DP_OPTION_GROUP:
        return under_hami(setting) && means(setting, "hami");
    case DP_OPTION_GROUP_GPU_LIMIT:
        return from_hami(setting, -1);
    case DP_OPTION_GROUP_ONE_GPU_LIMIT:
        return from_hami_for_gpu(setting, gpu);
    case DP_OPTION_CONTEXT_CHARGE:
        return under_hami(setting) && means(setting, "measured");
    default:
        return false;
    }
}
