/* Sizes, times, numbers and names. */
#include "core/size.h"
#include "core/text.h"
#include "fuzz.h"
#include "io/number.h"
#include <stdlib.h>
#include <string.h>

static void check_size(const char *text)
{
    dp_size size = {7, 7}, again;
    if (dp_size_parse(text, &size)) {
        REQUIRE(size.bytes == 7 && size.percent == 7);
        return;
    }
    REQUIRE(size.percent >= 0 && size.percent <= 100 && !(size.bytes && size.percent > 0));
    REQUIRE(size.bytes || dp_size_resolve(size, 80 * DP_GIB) <= 80 * DP_GIB);
    /* Only a zero or a word may come out as "no limit". */
    REQUIRE(dp_size_resolve(size, 80 * DP_GIB) || !strpbrk(text, "123456789"));
    /* What a message shows can be typed back in. Sizes in EiB are far past any limit. */
    if (size.bytes >> 60)
        return;
    REQUIRE(!dp_size_parse(dp_size_format(size.bytes).text, &again));
    REQUIRE(dp_max(again.bytes, size.bytes) - dp_min(again.bytes, size.bytes) <= size.bytes / 100);
}

static void check_time(const char *text)
{
    char clean[64];
    uint64_t milliseconds;
    /* Callers count in microseconds, and add the time of day. */
    if (dp_text_clean(text, clean, sizeof clean) && !dp_duration_parse(clean, &milliseconds))
        REQUIRE(milliseconds < INT64_MAX / 1000);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = fuzz_text(data, size);
    uint64_t number;
    check_size(text);
    check_time(text);
    if (parse_decimal((const char *)data, size, &number))
        REQUIRE(number == strtoull(text, NULL, 10));
    if (parse_hex((const char *)data, size, &number))
        REQUIRE(number == strtoull(text, NULL, 16));
    for (const char *c = text; *c; c++)
        REQUIRE(dp_utf8_length(c) <= strnlen(c, 4));
    REQUIRE(!dp_text_distance(text, "DEVPOOL_LOG") == !strcasecmp(text, "devpool_log"));
    free(text);
    return 0;
}
