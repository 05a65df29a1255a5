#include "report/write.h"
#include <jansson.h>
#include <string.h>
#include <sys/stat.h>

static const unsigned char page[] = {
#include "tools/report/page.inc"
    0};

/* Inside a script element only '<' can mean anything, and in JSON it occurs only in strings. */
static int write_escaped(const char *text, size_t size, void *to)
{
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '<')
            fputs("\\u003c", to);
        else
            fputc(text[i], to);
    }
    return 0;
}

devpool_status report_print_page(FILE *to, const void *model)
{
    static const char marker[] = "@DATA@";
    const char *start = (const char *)page, *place = strstr(start, marker);
    fwrite(start, 1, (size_t)(place - start), to);
    json_dump_callback(model, write_escaped, to, JSON_COMPACT | JSON_ENSURE_ASCII);
    fputs(place + strlen(marker), to);
    return DEVPOOL_OK;
}

bool is_same_file(const char *a, const char *b)
{
    struct stat x, y;
    return stat(a, &x) == 0 && stat(b, &y) == 0 && S_ISREG(x.st_mode) && x.st_dev == y.st_dev &&
           x.st_ino == y.st_ino;
}
