/* Sharing memory with another process on the same machine. Every call is thread-safe. */
#ifndef DEVPOOL_SHARE_H
#define DEVPOOL_SHARE_H

#include <devpool/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Plain bytes, to be sent by any means. Whoever has them can map the block. */
typedef struct devpool_share_handle {
    unsigned char bytes[256];
} devpool_share_handle;

/* Exports the live block that holds `ptr`, from `ptr` to its end. The handle works until the block
 * is freed. Keep the block live until every importer has closed it. Importers can also reach what
 * else lies in the block's pages or segment. Errors: BAD_POINTER, UNSUPPORTED, SYSTEM. */
DEVPOOL_API devpool_status devpool_share_export(devpool_pool *pool, const void *ptr,
                                                devpool_share_handle *handle);

/* Maps an exported block on the card that holds it. Cards that can be its peers may use the block
 * once the program has enabled peer access. `size` may be NULL. The memory stays charged to the
 * exporter. Imports of the same memory may give the same pointer; close it once for each. May block
 * until the exporter answers, for up to 10 seconds.
 * Errors: INVALID, NO_DEVICE (the card is not visible), BAD_POINTER (the block was freed), SYSTEM
 * (the exporter cannot be reached). */
DEVPOOL_API devpool_status devpool_share_import(const devpool_share_handle *handle, void **ptr,
                                                size_t *size);

/* Waits for the card and its peers, then ends an import. Pages are released with the last import
 * that lies on them. Errors: BAD_POINTER, CAPTURE. */
DEVPOOL_API devpool_status devpool_share_close(void *ptr);

/* The same, but waits only when it releases a page or a segment, and now and then to give addresses
 * back. So the caller must wait for its own work on the block before the exporter frees it. */
DEVPOOL_API devpool_status devpool_share_drop(void *ptr);

#ifdef __cplusplus
}
#endif
#endif
