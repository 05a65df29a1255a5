/* Blocks that other processes may map. */
#include "ctx/runtime/gate.h"
#include "pool/block.h"
#include <unistd.h>

_Atomic uint32_t *dp_export_frees;

static dp_exported_piece name_piece(const dp_range *block, uintptr_t address)
{
    return block->span->kind->name_piece(block->span, address);
}

/* The span is copied, since a whole block's may go as soon as the lock is dropped. */
static devpool_status export_piece(devpool_pool *pool, const dp_range *block,
                                   dp_exported_piece *piece)
{
    dp_span span = *block->span;
    DP_NEEDS_BOTH(pool);
    return DP_UNLOCKED(pool, span.kind->export_piece(&span, piece));
}

/* Exports one piece of each span for nothing, so that a GPU that cannot export says so now. */
static devpool_status find_exportable(devpool_pool *pool, const void *ptr, dp_range **block)
{
    if ((*block = dp_block_around(pool, ptr)) && dp_places_under(*block) & ~(1u << DP_PLACE_DEVICE))
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "%p cannot be exported while it is %s: wake it first", ptr,
                       (*block)->flags & DP_ASLEEP ? "asleep" : "in host memory");
    if (*block && !(*block)->span->exports) {
        dp_exported_piece piece = name_piece(*block, (uintptr_t)ptr);
        if (export_piece(pool, *block, &piece) != DEVPOOL_OK)
            return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot export this memory: %s",
                           pool->device->name, devpool_last_error());
        if (piece.fd >= 0)
            close(piece.fd);
        *block = dp_block_around(pool, ptr);
    }
    if (!*block || (uintptr_t)ptr - (*block)->start >= dp_block_usable(pool, *block))
        return dp_fail_pointer(pool, ptr);
    (*block)->span->exports = true;
    return DEVPOOL_OK;
}

devpool_status dp_pool_export(devpool_pool *pool, const void *ptr, dp_export *named, size_t *size,
                              dp_export_extent *extent)
{
    dp_range *block;
    DP_INSIDE_GATE();
    pool = dp_pool_holding(pool, ptr);
    dp_pool_enter(pool);
    devpool_status status = find_exportable(pool, ptr, &block);
    if (status == DEVPOOL_OK) {
        if (!(block->flags & DP_EXPORTED))
            block->export_id = named->id;
        dp_block_fix(pool, block, DP_EXPORTED);
        uintptr_t end = block->start + dp_block_usable(pool, block);
        dp_exported_piece last = name_piece(block, end - 1);
        *named = (dp_export){pool->serial, block->start, block->export_id};
        *size = end - (uintptr_t)ptr;
        *extent = (dp_export_extent){name_piece(block, (uintptr_t)ptr).name, last.name,
                                     last.start + last.size - end,
                                     dp_export_frees[block->export_id % DP_FREE_COUNTS]};
    }
    dp_pool_leave(pool);
    return status;
}

typedef struct lookup {
    const dp_export *named;
    uintptr_t address;
    const uint64_t *known;
    dp_exported_piece *piece;
    devpool_status status;
} lookup;

static void look_in(devpool_pool *pool, void *arg)
{
    lookup *l = arg;
    if (pool->serial != l->named->pool)
        return;
    dp_pool_enter(pool);
    const dp_range *block = *dp_block_at(pool, (void *)l->named->block);
    if (block && block->flags & DP_EXPORTED && block->export_id == l->named->id &&
        l->address - block->start < block->size) {
        *l->piece = name_piece(block, l->address);
        bool is_known = !l->known || l->piece->name == l->known[0] || l->piece->name == l->known[1];
        l->status = is_known ? DEVPOOL_OK : export_piece(pool, block, l->piece);
    }
    dp_pool_leave(pool);
}

devpool_status dp_export_piece(const dp_export *named, uintptr_t address, const uint64_t *known,
                               dp_exported_piece *piece)
{
    lookup l = {named, address, known, piece,
                dp_fail(DEVPOOL_ERROR_BAD_POINTER, "the block has been freed")};
    dp_pools_visit(look_in, &l);
    return l.status;
}
