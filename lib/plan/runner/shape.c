/* Shapes: their size, and how they are written. */
#include "buffer/type.h"
#include "plan/runner/graph.h"
#include <string.h>

const char *dp_shape_fault(const devpool_shape *shape, size_t *bytes)
{
    size_t size = devpool_type_size(shape->type);
    bool empty = false;
    if (shape->rank > DEVPOOL_MAX_RANK)
        return "has no rank from 0 to 8";
    if (!size)
        return "has no known type";
    /* An empty axis does not excuse the others: one of them may be a negative number. */
    for (unsigned i = 0; i < shape->rank; i++) {
        empty |= !shape->dims[i];
        if (__builtin_mul_overflow(size, dp_max(shape->dims[i], 1), &size) ||
            size > DP_MAX_TENSOR_BYTES)
            return "holds more than 256 TiB, or has a negative dimension";
    }
    *bytes = empty ? 0 : size;
    return NULL;
}

size_t devpool_shape_bytes(const devpool_shape *shape)
{
    size_t bytes;
    return shape && !dp_shape_fault(shape, &bytes) ? bytes : SIZE_MAX;
}

bool dp_shape_equal(const devpool_shape *known, const devpool_shape *other)
{
    return known->type == other->type && known->rank == other->rank &&
           !memcmp(known->dims, other->dims, known->rank * sizeof *known->dims);
}

dp_shape_text dp_shape_format(const devpool_shape *shape)
{
    dp_shape_text out;
    char *at = out.text + sprintf(out.text, "%s[", dp_types[shape->type].name);
    for (unsigned i = 0; i < shape->rank; i++)
        at += sprintf(at, "%s%zu", i ? ", " : "", shape->dims[i]);
    sprintf(at, "]");
    return out;
}
