/* Tags, and the places that allocations come from. Both are interned and never freed. */
#ifndef DP_OBSERVE_SITE_H
#define DP_OBSERVE_SITE_H

#include <devpool/observe.h>
#include <stdatomic.h>

#define DP_MAX_TAGS 4096 /* number 0 is no tag */

typedef struct dp_site {
    struct dp_site *next; /* in its hash chain */
    uint64_t hash;
    uint32_t number; /* from 0, in the order of first use */
    uint16_t tag;
    uint16_t frame_count;
    const char *script; /* what the stack hook gave, or NULL */
    void *frames[];     /* return addresses, innermost first */
} dp_site;

/* Errors: INVALID, OUT_OF_MEMORY. */
devpool_status dp_tag_intern(const char *text, uint16_t *tag);
/* 0 if there is none. */
uint16_t dp_tag_find(const char *text);
/* NULL for 0, and past the last one. */
const char *dp_tag_name(size_t tag);

/* This thread's scopes. A region is known by its tag, and 0 is none. */
devpool_status dp_scope_push_region(uint16_t region);
devpool_status dp_scope_pop_region(void);
uint16_t dp_scope_region(void);

/* The site of an allocation that this thread is making, with frames from `caller` outwards. NULL if
 * there is neither a tag nor a stack, or no memory. No lock may be held. */
const dp_site *dp_site_here(void *caller);

/* The same without the stack hook, for a caller that may hold a lock which the interpreter wants.
 */
const dp_site *dp_site_native(void *caller);

/* The same stack with another tag. `site` may be NULL. NULL without memory. */
const dp_site *dp_site_retag(const dp_site *site, uint16_t tag);

size_t dp_site_count(void);

#endif
