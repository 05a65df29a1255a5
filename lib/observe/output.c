#include "observe/output.h"

#include "core/error.h"
#include "core/shared_file.h"
#include "core/text.h"
#include <inttypes.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void dp_output_name(char *name, size_t capacity, const char *pattern, const char *part,
                    unsigned attempt)
{
    const char *slash = strrchr(pattern, '/'), *base = slash ? slash + 1 : pattern;
    const char *dot = strrchr(base, '.');
    char run[16] = "";
    if (!dot || dot == base)
        dot = base + strlen(base);
    if (attempt > 1)
        snprintf(run, sizeof run, "-%u", attempt);
    snprintf(name, capacity, "%.*s%s%d%s.%s%s", (int)(dot - pattern), pattern, *base ? "." : "",
             (int)getpid(), run, part, dot);
}

devpool_status dp_output_write(const char *path, dp_printer *print, const void *arg)
{
    char draft[PATH_MAX + 32];
    struct stat about;
    bool exists = !lstat(path, &about), in_place = exists && !S_ISREG(about.st_mode);
    snprintf(draft, sizeof draft, "%s.%08" PRIx32 ".tmp", path, (uint32_t)dp_random());
    FILE *out = in_place ? fopen(path, "we") : fopen(draft, "wxe");
    if (out && exists && !in_place)
        fchmod(fileno(out), about.st_mode & 0777);
    devpool_status status = out ? print(out, arg) : DEVPOOL_OK;
    bool written = out && !ferror(out);
    written = out && !fclose(out) && written;
    if (status == DEVPOOL_OK && (!written || (!in_place && rename(draft, path))))
        status = dp_fail(DEVPOOL_ERROR_SYSTEM, "%.400s cannot be written: %m", path);
    if (status != DEVPOOL_OK && !in_place)
        unlink(draft);
    return status;
}

static void begin(dp_json *json, const char *key)
{
    if (json->needs_comma)
        fputc(',', json->out);
    if (key)
        fprintf(json->out, "\"%s\":", key);
    json->needs_comma = true;
}

void dp_json_open(dp_json *json, const char *key, char bracket)
{
    begin(json, key);
    fprintf(json->out, "%s%c", key ? "" : "\n", bracket);
    json->needs_comma = false;
}

void dp_json_close(dp_json *json, char bracket)
{
    fputc(bracket, json->out);
    json->needs_comma = true;
}

void dp_json_number(dp_json *json, const char *key, uint64_t number)
{
    begin(json, key);
    fprintf(json->out, "%" PRIu64, number > INT64_MAX ? INT64_MAX : number);
}

void dp_json_flag(dp_json *json, const char *key, bool flag)
{
    begin(json, key);
    fputs(flag ? "true" : "false", json->out);
}

void dp_json_address(dp_json *json, const char *key, uintptr_t address)
{
    begin(json, key);
    fprintf(json->out, "\"0x%" PRIxPTR "\"", address);
}

void dp_json_text(dp_json *json, const char *key, const char *text)
{
    begin(json, key);
    fputs(text ? "\"" : "null", json->out);
    if (!text)
        return;
    for (size_t length; *text; text += length ? length : 1) {
        length = dp_utf8_length(text);
        if ((unsigned char)*text < 0x20 || *text == '"' || *text == '\\')
            fprintf(json->out, "\\u%04x", *text);
        else
            fwrite(length ? text : "?", 1, length ? length : 1, json->out);
    }
    fputc('"', json->out);
}
