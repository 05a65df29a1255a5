#include "io/input.h"
#include "core/error.h"
#include "core/size.h"
#include <errno.h>
#include <lzma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

/* `xz -9` needs 65 MiB to unpack, so only a damaged header asks for this much. */
#define XZ_MEMORY_LIMIT (2 * DP_GIB)

typedef struct span {
    unsigned char *at;
    size_t size;
} span;

struct input {
    const char *name;
    FILE *file;
    /* Moves some bytes from `packed` to `out`. `packed` is empty only at the end of the file. */
    devpool_status (*unpack)(input *in, span *out);
    span packed;
    bool ended;
    bool cut_short;
    bool inside_member;
    z_stream gzip;
    lzma_stream xz;
    unsigned char buffer[1 << 16];
};

static void advance(span *bytes, size_t count)
{
    bytes->at += count;
    bytes->size -= count;
}

static devpool_status no_memory(const input *in)
{
    return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "%s: no host memory to unpack it", in->name);
}

static devpool_status unpack_plain(input *in, span *out)
{
    size_t count = dp_min(in->packed.size, out->size);
    memcpy(out->at, in->packed.at, count);
    advance(&in->packed, count);
    advance(out, count);
    in->ended = count == 0;
    return DEVPOOL_OK;
}

static devpool_status unpack_gzip(input *in, span *out)
{
    /* A file may hold several members, and zeros after them. */
    if (!in->inside_member) {
        in->ended = in->packed.size == 0;
        while (in->packed.size && *in->packed.at == 0)
            advance(&in->packed, 1);
        if (!in->packed.size)
            return DEVPOOL_OK;
        inflateReset(&in->gzip);
    }
    uInt room = (uInt)dp_min(out->size, DP_GIB);
    in->gzip.next_in = in->packed.at;
    in->gzip.avail_in = (uInt)in->packed.size;
    in->gzip.next_out = out->at;
    in->gzip.avail_out = room;
    int result = inflate(&in->gzip, Z_NO_FLUSH);
    advance(&in->packed, in->packed.size - in->gzip.avail_in);
    advance(out, room - in->gzip.avail_out);
    in->inside_member = result != Z_STREAM_END;

    if (result == Z_BUF_ERROR)
        in->ended = in->cut_short = true;
    else if (result == Z_MEM_ERROR)
        return no_memory(in);
    else if (result != Z_OK && result != Z_STREAM_END)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s: the gzip data is damaged (%s)", in->name,
                       in->gzip.msg ? in->gzip.msg : zError(result));
    return DEVPOOL_OK;
}

static devpool_status unpack_xz(input *in, span *out)
{
    in->xz.next_in = in->packed.at;
    in->xz.avail_in = in->packed.size;
    in->xz.next_out = out->at;
    in->xz.avail_out = out->size;
    lzma_ret result = lzma_code(&in->xz, in->packed.size ? LZMA_RUN : LZMA_FINISH);
    advance(&in->packed, in->packed.size - in->xz.avail_in);
    advance(out, out->size - in->xz.avail_out);

    in->cut_short = result == LZMA_BUF_ERROR;
    in->ended = in->cut_short || result == LZMA_STREAM_END;
    if (result == LZMA_MEM_ERROR)
        return no_memory(in);
    if (result != LZMA_OK && !in->ended)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s: the xz data is damaged", in->name);
    return DEVPOOL_OK;
}

static devpool_status refill(input *in)
{
    in->packed = (span){in->buffer, fread(in->buffer, 1, sizeof in->buffer, in->file)};
    if (ferror(in->file))
        return dp_fail(DEVPOOL_ERROR_INVALID, "cannot read %s: %s", in->name, strerror(errno));
    return DEVPOOL_OK;
}

static bool starts_with(const input *in, const char *magic)
{
    return in->packed.size >= strlen(magic) && memcmp(in->buffer, magic, strlen(magic)) == 0;
}

static devpool_status choose_codec(input *in)
{
    static const struct {
        const char *magic;
        const char *advice;
    } others[] = {
        {"\x28\xb5\x2f\xfd", "zstd data; pipe it in through 'zstd -dc'"},
        {"BZh91AY", "bzip2 data; pipe it in through 'bzip2 -dc'"},
        {"PK\x03\x04", "a zip archive or a workbook; extract it, or save it as CSV"},
    };
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        if (starts_with(in, others[i].magic))
            return dp_fail(DEVPOOL_ERROR_INVALID, "%s is %s", in->name, others[i].advice);

    if (starts_with(in, "\x80") && in->packed.size > 1 && in->buffer[1] >= 2 && in->buffer[1] <= 5)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "%s is a pickle, perhaps a PyTorch memory snapshot: make a trace of it with "
                       "`devpool convert FILE --output TRACE.csv`",
                       in->name);

    bool ready = true;
    in->unpack = unpack_plain;
    if (starts_with(in, "\x1f\x8b")) {
        in->unpack = unpack_gzip;
        ready = inflateInit2(&in->gzip, 16 + MAX_WBITS) == Z_OK;
    } else if (starts_with(in, "\3757zXZ")) {
        in->unpack = unpack_xz;
        ready = lzma_stream_decoder(&in->xz, XZ_MEMORY_LIMIT, LZMA_CONCATENATED) == LZMA_OK;
    }
    return ready ? DEVPOOL_OK : no_memory(in);
}

static devpool_status start(input *in, const char *path)
{
    bool piped = strcmp(path, "-") == 0;
    in->name = piped ? "standard input" : path;
    in->file = piped ? stdin : fopen(path, "rbe");
    if (!in->file)
        return dp_fail(DEVPOOL_ERROR_INVALID, "cannot open %s: %s", path, strerror(errno));
    DP_TRY(refill(in));
    return choose_codec(in);
}

devpool_status input_open(const char *path, input **in)
{
    input *made = calloc(1, sizeof *made);
    if (!made)
        return dp_fail_metadata();
    devpool_status status = start(made, path);
    if (status == DEVPOOL_OK)
        *in = made;
    else
        input_close(made);
    return status;
}

void input_close(input *in)
{
    if (!in)
        return;
    if (in->unpack == unpack_gzip)
        inflateEnd(&in->gzip);
    lzma_end(&in->xz);
    if (in->file && in->file != stdin)
        fclose(in->file);
    free(in);
}

devpool_status input_read(input *in, void *buffer, size_t size, size_t *got)
{
    span out = {buffer, size};
    while (out.size && !in->ended) {
        if (!in->packed.size && !feof(in->file))
            DP_TRY(refill(in));
        DP_TRY(in->unpack(in, &out));
    }
    *got = size - out.size;
    return DEVPOOL_OK;
}

const char *input_name(const input *in)
{
    return in->name;
}

bool input_cut_short(const input *in)
{
    return in->cut_short;
}
