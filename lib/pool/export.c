/* Blocks that other processes may map. */
#include "pool/block.h"
#include <unistd.h>

/* The span is copied, since a whole block's may go as soon as the lock is dropped. */
static devpool_status export_piece(devpool_pool *pool, const dp_range *block, uintptr_t address,
                                   dp_exported_piece *piece)
{
    dp_span span = *block->span;
    DP_NEEDS_BOTH(pool);
    return DP_UNLOCKED(pool, span.kind->export_piece(&span, address, piece));
}

/* Exports the first piece once, so that a GPU that cannot export says so now. */
static devpool_status mark(devpool_pool *pool, const void *ptr, dp_export *named, size_t *size)
{
    uintptr_t address = (uintptr_t)ptr;
    dp_exported_piece piece;
    dp_range *block = dp_block_around(pool, ptr);
    if (!block)
        return dp_fail_pointer(pool, ptr);
    if (export_piece(pool, block, address, &piece) != DEVPOOL_OK)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot export this memory: %s",
                       pool->device->name, devpool_last_error());
    if (piece.fd >= 0)
        close(piece.fd);
    if (!(block = dp_block_around(pool, ptr)) ||
        address - block->start >= dp_block_usable(pool, block))
        return dp_fail_pointer(pool, ptr);
    if (!(block->flags & DP_EXPORTED))
        block->export_id = named->id;
    block->flags |= DP_EXPORTED;
    *named = (dp_export){pool->serial, block->start, block->export_id};
    *size = block->start + dp_block_usable(pool, block) - address;
    return DEVPOOL_OK;
}

devpool_status dp_pool_export(devpool_pool *pool, const void *ptr, dp_export *named, size_t *size)
{
    dp_pool_enter(pool);
    devpool_status status = mark(pool, ptr, named, size);
    dp_pool_leave(pool);
    return status;
}

typedef struct lookup {
    const dp_export *named;
    uintptr_t address;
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
        l->address - block->start < block->size)
        l->status = export_piece(pool, block, l->address, l->piece);
    dp_pool_leave(pool);
}

devpool_status dp_export_piece(const dp_export *named, uintptr_t address, dp_exported_piece *piece)
{
    lookup l = {named, address, piece,
                dp_fail(DEVPOOL_ERROR_BAD_POINTER, "the block has been freed")};
    dp_pools_visit(look_in, &l);
    return l.status;
}
