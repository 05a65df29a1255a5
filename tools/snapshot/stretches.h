/* A snapshot's blocks and free ranges. There may be millions, and as JSON values each would take
 * ten times its text, so they are taken out of the text before the rest is parsed. */
#ifndef TOOLS_SNAPSHOT_STRETCHES_H
#define TOOLS_SNAPSHOT_STRETCHES_H

#include "cli/json.h"
#include <stddef.h>

typedef enum stretch_kind {
    STRETCH_LIVE,
    STRETCH_FREE,
    STRETCH_PENDING,
    STRETCH_KIND_COUNT
} stretch_kind;

/* A block counts as off the card if any of it is. */
typedef enum stretch_place {
    STRETCH_ON_DEVICE,
    STRETCH_ASLEEP,
    STRETCH_ON_HOST
} stretch_place;

typedef struct stretch {
    uint64_t address, size, requested;
    uint32_t site; /* counting from 1; 0 for none */
    stretch_kind kind : 8;
    stretch_place place : 8;
} stretch;

/* A zeroed one is empty. */
typedef struct stretches {
    struct stretch_list {
        stretch *items;
        size_t count, capacity;
    } * of_pool;
    size_t pool_count;
    uint64_t held;
    char problem[160]; /* the first; "" if there is none */
} stretches;

/* Takes what it can from the text, which keeps its line breaks. Gives the size that is left. */
size_t stretches_take_text(stretches *s, char *bytes, size_t size);

/* Takes the rest from the parsed snapshot, and checks the sites. Afterwards each pool has a list.
 */
void stretches_finish(stretches *s, const json_t *root);

void stretches_destroy(stretches *s);

#endif
