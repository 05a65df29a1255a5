#include "snapshot/read.h"
#include "cli/message.h"
#include "core/size.h"
#include "io/input.h"
#include "io/number.h"
#include "observe/snapshot.h"
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MOST_BYTES (256 * DP_MIB)

typedef struct text {
    char *bytes;
    size_t size;
} text;

static bool starts_as_json(const char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        if (!strchr(" \t\r\n\xef\xbb\xbf\xff\xfe", bytes[i]))
            return bytes[i] == '{';
    return false;
}

bool snapshot_is_likely(const char *path)
{
    struct stat about;
    char start[256];
    size_t got = 0;
    input *in;
    if (strcmp(path, "-") == 0 || stat(path, &about) != 0 || !S_ISREG(about.st_mode) ||
        input_open(path, &in) != DEVPOOL_OK)
        return false;
    bool is_json =
        input_read(in, start, sizeof start, &got) == DEVPOOL_OK && starts_as_json(start, got);
    input_close(in);
    return is_json;
}

static devpool_status read_all(input *in, text *t)
{
    for (size_t capacity = 64 * DP_KIB, got;; capacity = dp_min(2 * capacity, MOST_BYTES + 1)) {
        t->bytes = resize_or_exit(t->bytes, capacity, 1);
        DP_TRY(input_read(in, t->bytes + t->size, capacity - t->size, &got));
        t->size += got;
        if (!starts_as_json(t->bytes, t->size))
            return dp_fail(DEVPOOL_ERROR_INVALID, "%s is not a snapshot: it is %s", input_name(in),
                           t->size ? "not a JSON object" : "empty");
        if (t->size > MOST_BYTES)
            return dp_fail(DEVPOOL_ERROR_INVALID, "%s: a snapshot can be at most %s",
                           input_name(in), dp_size_format(MOST_BYTES).text);
        if (t->size < capacity)
            return DEVPOOL_OK;
    }
}

/* What cannot be converted is left out, and the parser then reports the place. */
static void from_utf16(text *t)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return;
    size_t capacity = 2 * t->size, room = capacity;
    char *from = t->bytes, *converted = resize_or_exit(NULL, capacity, 1), *to = converted;
    iconv(converter, &from, &t->size, &to, &room);
    iconv_close(converter);
    free(t->bytes);
    *t = (text){converted, capacity - room};
}

static devpool_status parse(const char *name, text *t, snapshot *s)
{
    json_error_t error;
    if ((unsigned char)t->bytes[0] >= 0xfe)
        from_utf16(t);
    size_t mark = t->size >= 3 && memcmp(t->bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    size_t left = stretches_take_text(&s->stretches, t->bytes + mark, t->size - mark);
    if ((s->root = json_loadb(t->bytes + mark, left, JSON_REJECT_DUPLICATES, &error)))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_INVALID, "%s, line %d: %s", name, error.line, error.text);
}

uint64_t address_at(const json_t *object, const char *key)
{
    const char *digits = text_at(object, key);
    uint64_t address;
    return parse_hex(digits, strlen(digits), &address) ? address : 0;
}

static devpool_status check(const char *name, snapshot *s)
{
    const json_t *root = s->root, *version = json_object_get(root, "format_version");
    if (strcmp(text_at(root, "format"), DP_SNAPSHOT_FORMAT) != 0 ||
        !json_is_array(json_object_get(root, "pools")))
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "%s is not a snapshot; 'devpool snapshot' and DEVPOOL_SNAPSHOT write those",
                       name);
    if (!json_is_integer(version))
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "%s: format_version is not a whole number in plain digits, without quotes",
                       name);
    if ((uint64_t)json_integer_value(version) > DP_SNAPSHOT_VERSION)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "%s: devpool %s reads format_version %d, not this one", name,
                       devpool_version(), DP_SNAPSHOT_VERSION);
    EACH_AT (pool, root, "pools")
        if (!json_is_array(json_object_get(pool, "blocks")))
            return dp_fail(DEVPOOL_ERROR_INVALID, "%s: pools[%zu] has no blocks", name, pool_at);
    stretches_finish(&s->stretches, root);
    if (*s->stretches.problem)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s: %s", name, s->stretches.problem);
    return DEVPOOL_OK;
}

devpool_status snapshot_parse(const char *name, char *bytes, size_t size, snapshot *read)
{
    text t = {.size = size};
    snapshot s = {0};
    t.bytes = bytes;
    devpool_status status = parse(name, &t, &s);
    free(t.bytes);
    if (status == DEVPOOL_OK)
        status = check(name, &s);
    if (status == DEVPOOL_OK)
        *read = s;
    else
        snapshot_destroy(&s);
    return status;
}

devpool_status snapshot_read(const char *path, snapshot *read)
{
    input *in;
    text t = {0};
    DP_TRY(input_open(path, &in));
    devpool_status status = read_all(in, &t);
    if (status == DEVPOOL_OK)
        status = snapshot_parse(input_name(in), t.bytes, t.size, read);
    else
        free(t.bytes);
    input_close(in);
    return status;
}

void snapshot_destroy(snapshot *s)
{
    json_decref(s->root);
    stretches_destroy(&s->stretches);
}
