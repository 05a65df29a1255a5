/* Who owns memory: tags, allocation sites and snapshots. Every call is thread-safe. Until a tag, a
 * stack or a trace is first asked for, none of this costs an allocation anything. */
#ifndef DEVPOOL_OBSERVE_H
#define DEVPOOL_OBSERVE_H

#include <devpool/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A tag is any text of 1 to 127 bytes, and is copied. A process can have 4,095 different ones. */
#define DEVPOOL_TAG_MAX 128

/* Gives the tag to what this thread allocates until the matching pop. Scopes nest 64 deep, and the
 * innermost wins. Errors: INVALID (a bad tag, too many tags or scopes, a pop with no push). */
DEVPOOL_API devpool_status devpool_tag_push(const char *tag);
DEVPOOL_API devpool_status devpool_tag_pop(void);

/* Gives the live block that holds `ptr` this tag in place of its own; NULL leaves it with none. The
 * second call takes a block of any default pool. Neither blocks. Errors: BAD_POINTER, INVALID. */
DEVPOOL_API devpool_status devpool_pool_tag(devpool_pool *pool, const void *ptr, const char *tag);
DEVPOOL_API devpool_status devpool_tag(const void *ptr, const char *tag);

typedef struct devpool_tag_stats {
    size_t struct_size; /* set by the caller */
    size_t live_bytes;
    size_t peak_live_bytes;
    uint64_t live_blocks;
    char tag[DEVPOOL_TAG_MAX];
} devpool_tag_stats;

/* What the pool holds under the process's tag number `index`, counting from 0 in the order of first
 * use. Does not block. Errors: INVALID (past the last tag). */
DEVPOOL_API devpool_status devpool_pool_get_tag_stats(devpool_pool *pool, size_t index,
                                                      devpool_tag_stats *stats);

/* Writes an interpreter's call stack into `text` as a string: one frame a line, innermost first.
 * Runs on the allocating thread, with no devpool lock held, and must not call devpool. */
typedef void (*devpool_stack_hook)(char *text, size_t capacity);

/* While DEVPOOL_STACKS is on, a stack that the hook gives stands in for the native one. NULL
 * removes the hook; calls that have begun are not waited for. */
DEVPOOL_API void devpool_set_stack_hook(devpool_stack_hook hook);

/* Writes the blocks of every pool to a JSON file, which is replaced only once it is whole. Holds
 * each pool up while its blocks are copied. Errors: SYSTEM, OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_snapshot_write(const char *path);

#ifdef __cplusplus
}
#endif
#endif
