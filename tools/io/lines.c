#include "io/lines.h"
#include "core/error.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Small enough to stay in the cache until it is parsed. */
#define READ_BYTES ((size_t)1 << 16)
/* A UTF-16 unit of two bytes becomes up to three. */
#define BUFFER_BYTES (MAX_LINE_BYTES + 1 + READ_BYTES / 2 * 3)

/* Rewrites as UTF-8 the UTF-16 that Windows shells and spreadsheets write. Surrogates are coded
 * one by one, which keeps different names different without state between reads. */
static size_t narrow(char *text, size_t size, int low)
{
    unsigned char units[READ_BYTES];
    memcpy(units, text, size);
    char *out = text;
    for (size_t i = 0; i + 1 < size; i += 2) {
        unsigned c = units[i + low] | (unsigned)units[i + !low] << 8;
        if (c >= 0x800) {
            *out++ = (char)(0xe0 | c >> 12);
            *out++ = (char)(0x80 | (c >> 6 & 0x3f));
        } else if (c >= 0x80) {
            *out++ = (char)(0xc0 | c >> 6);
        }
        *out++ = (char)(c < 0x80 ? c : 0x80 | (c & 0x3f));
    }
    return (size_t)(out - text);
}

static devpool_status refill(lines *reader)
{
    size_t kept = reader->end - reader->start;
    if (kept > MAX_LINE_BYTES + 1)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "%s, line %" PRIu64 ": the line is longer than 1 MiB; is this a text file?",
                       input_name(reader->in), reader->number + 1);
    bool first = reader->end == 0 && reader->number == 0;
    memmove(reader->buffer, reader->buffer + reader->start, kept);

    char *fresh = reader->buffer + kept;
    size_t got;
    DP_TRY(input_read(reader->in, fresh, READ_BYTES, &got));
    reader->ended = got < READ_BYTES;
    if (first && got >= 2 && memcmp(fresh, "\xff\xfe", 2) == 0)
        reader->utf16_low = 0;
    if (first && got >= 2 && memcmp(fresh, "\xfe\xff", 2) == 0)
        reader->utf16_low = 1;
    if (reader->utf16_low >= 0)
        got = narrow(fresh, got, reader->utf16_low);

    reader->start = 0;
    reader->end = kept + got;
    reader->has_returns = memchr(reader->buffer, '\r', reader->end) != NULL;
    return DEVPOOL_OK;
}

devpool_status lines_open(lines *reader, const char *path)
{
    *reader = (lines){.buffer = malloc(BUFFER_BYTES), .utf16_low = -1};
    if (!reader->buffer)
        return dp_fail_metadata();
    return input_open(path, &reader->in);
}

void lines_close(lines *reader)
{
    input_close(reader->in);
    free(reader->buffer);
}

static size_t line_length(const lines *reader, const char *text, size_t size)
{
    if (!reader->has_returns) {
        const char *feed = memchr(text, '\n', size);
        return feed ? (size_t)(feed - text) : size;
    }
    size_t length = 0;
    while (length < size && text[length] != '\n' && text[length] != '\r')
        length++;
    return length;
}

devpool_status lines_next(lines *reader, slice *line)
{
    const char *text;
    size_t size;
    size_t length;
    for (;;) {
        text = reader->buffer + reader->start;
        size = reader->end - reader->start;
        length = line_length(reader, text, size);
        /* A carriage return that ends the buffer may have its line feed still to come. */
        if (reader->ended || length + 1 < size || (length < size && text[length] == '\n'))
            break;
        DP_TRY(refill(reader));
    }
    if (size == 0) {
        *line = (slice){0};
        return DEVPOOL_OK;
    }

    reader->number++;
    reader->unterminated = length == size;
    reader->start += length + !reader->unterminated;
    if (length + 1 < size && text[length] == '\r' && text[length + 1] == '\n')
        reader->start++;
    /* Any line may start with a mark, since files get joined. */
    size_t mark = length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    *line = (slice){text + mark, length - mark};
    return DEVPOOL_OK;
}
