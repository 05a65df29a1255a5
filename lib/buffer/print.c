/* Printing a buffer, for debugging. */
#include "buffer/storage.h"
#include "buffer/type.h"
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define RANGES_SHOWN 4

typedef union element {
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    uint64_t u64;
    float f32[2];
    double f64[2];
} element;

static uint64_t bits_of(const element *value, size_t size)
{
    return size == 1 ? value->u8 : size == 2 ? value->u16 : size == 4 ? value->u32 : value->u64;
}

static double half_to_double(uint16_t bits)
{
    unsigned exponent = bits >> 10 & 31u, fraction = bits & 1023u;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? (double)((uint64_t)(fraction + 1024) << (exponent - 1)) * 0x1p-24
                                 : fraction * 0x1p-24;
    return bits >> 15 ? -size : size;
}

static void print_element(FILE *out, const dp_type *type, const char *bytes)
{
    element value = {0};
    memcpy(&value, bytes, type->size);
    uint64_t bits = bits_of(&value, type->size), sign = 1ull << (dp_min(type->size, 8) * 8 - 1);
    switch (type->type_class) {
    case DP_UNSIGNED:
        fprintf(out, "%" PRIu64, bits);
        break;
    case DP_SIGNED:
        fprintf(out, "%" PRId64, (int64_t)((bits ^ sign) - sign));
        break;
    case DP_BOOLEAN:
        fputs(bits ? "true" : "false", out);
        break;
    case DP_BFLOAT:
        value.u32 = (uint32_t)bits << 16;
        fprintf(out, "%g", value.f32[0]);
        break;
    case DP_FLOAT:
        if (type->size == 8)
            fprintf(out, "%.15g", value.f64[0]);
        else
            fprintf(out, "%.7g", type->size == 4 ? value.f32[0] : half_to_double(value.u16));
        break;
    case DP_COMPLEX:
        if (type->size == 16)
            fprintf(out, "%.15g%+.15gi", value.f64[0], value.f64[1]);
        else
            fprintf(out, "%.7g%+.7gi", value.f32[0], value.f32[1]);
        break;
    }
}

static void print_staleness(FILE *out, const dp_storage *storage, devpool_side side,
                            dp_extent extent)
{
    dp_filter filter = {.without = dp_on(side)};
    size_t stale = dp_states_count(&storage->states, extent, filter), shown = 0;
    fputs(!stale ? ", current" : stale < dp_extent_size(extent) ? ", stale in" : ", stale", out);
    if (stale == dp_extent_size(extent))
        return;
    dp_walk walk = dp_walk_start(&storage->states, extent, filter);
    for (bool more = dp_walk_next(&walk); more;) {
        dp_extent part = walk.part;
        while ((more = dp_walk_next(&walk)) && walk.part.start == part.end)
            part.end = walk.part.end;
        if (shown++ == RANGES_SHOWN) {
            fputs(" and more", out);
            return;
        }
        fprintf(out, " [%zu, %zu)", (part.start - extent.start) / storage->element,
                (part.end - extent.start) / storage->element);
    }
}

static void print_elements(FILE *out, const dp_storage *storage, devpool_side side, dp_extent shown,
                           const char *bytes)
{
    for (dp_walk walk = dp_walk_start(&storage->states, shown, (dp_filter){0});
         dp_walk_next(&walk);) {
        for (size_t at = walk.part.start; at < walk.part.end; at += storage->element) {
            fputc(' ', out);
            if (walk.state & dp_on(side))
                print_element(out, &dp_types[storage->type], bytes + (at - shown.start));
            else
                fputc('_', out);
        }
    }
}

static devpool_status print_contents(FILE *out, dp_storage *storage, devpool_side side,
                                     dp_extent shown)
{
    dp_block *block = storage->blocks[side];
    devpool_queue *queue;
    if (side == DEVPOOL_HOST) {
        DP_TRY(dp_block_order(block, shown, false, NULL));
        print_elements(out, storage, side, shown, block->ptr + shown.start);
        return DEVPOOL_OK;
    }
    DP_TRY(dp_queue_of_job(storage->gpu, DP_JOB_DOWNLOADS, &queue));
    char *bytes = malloc(dp_extent_size(shown));
    devpool_status status =
        bytes ? dp_storage_peek(storage, shown, queue, bytes) : dp_fail_metadata();
    if (status == DEVPOOL_OK)
        print_elements(out, storage, side, shown, bytes);
    free(bytes);
    return status;
}

static devpool_status print_side(FILE *out, dp_storage *storage, devpool_side side,
                                 dp_extent extent, size_t count)
{
    static const char *const origins[] = {
        [DP_FROM_WORKSPACE] = "in a workspace", [DP_OWNED] = "adopted", [DP_BORROWED] = "borrowed"};
    const dp_block *block = storage->blocks[side];
    dp_user me = {.side = DEVPOOL_HOST, .thread = pthread_self()};
    dp_extent shown = extent;
    if (count < dp_extent_size(extent) / storage->element)
        shown.end = shown.start + count * storage->element;
    if (!block) {
        fprintf(out, "  %s: not allocated\n", dp_side_name(side));
        return DEVPOOL_OK;
    }
    fprintf(out, "  %s: %s", dp_side_name(side),
            block->origin == DP_FROM_POOL ? block->device->name : origins[block->origin]);
    print_staleness(out, storage, side, extent);
    if (dp_check_holds(storage, shown, false, &me) != DEVPOOL_OK) {
        fputs(", being written", out);
    } else if (dp_extent_size(shown)) {
        fputc(':', out);
        DP_TRY(print_contents(out, storage, side, shown));
        fputs(shown.end < extent.end ? " ..." : "", out);
    }
    fputc('\n', out);
    return DEVPOOL_OK;
}

static devpool_status print(FILE *out, const devpool_buffer *buffer, size_t count)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_extent extent = dp_extent_of(buffer);
    fprintf(out, "%s[%zu] on %s", dp_types[storage->type].name,
            dp_extent_size(extent) / storage->element,
            storage->gpu ? storage->gpu->name : "the host");
    if (buffer->is_view)
        fprintf(out, ", a view at %zu", extent.start / storage->element);
    fprintf(out, "%s%s\n", storage->hold_count ? ", acquired" : "",
            dp_address_is_out(storage) ? ", address out" : "");
    DP_TRY(print_side(out, storage, DEVPOOL_HOST, extent, count));
    return storage->gpu ? print_side(out, storage, DEVPOOL_DEVICE, extent, count) : DEVPOOL_OK;
}

/* The text is made first, so that a failure writes nothing and a slow file holds no lock. */
devpool_status devpool_buffer_print(devpool_buffer *buffer, size_t count, FILE *file)
{
    char *text = NULL;
    size_t length = 0;
    if (!file)
        return dp_fail_null("file");
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return dp_fail_metadata();
    devpool_status status = print(out, buffer, count);
    bool whole = !ferror(out);
    if ((fclose(out) != 0 || !whole) && status == DEVPOOL_OK)
        status = dp_fail_metadata();
    if (status == DEVPOOL_OK && fwrite(text, 1, length, file) != length)
        status = dp_fail(DEVPOOL_ERROR_SYSTEM, "the buffer cannot be printed: %m");
    free(text);
    return status;
}
