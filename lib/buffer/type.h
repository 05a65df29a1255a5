/* Element types. */
#ifndef DP_BUFFER_TYPE_H
#define DP_BUFFER_TYPE_H

#include <devpool/buffer.h>

/* The values are DLPack's DLDataTypeCode. */
typedef enum dp_type_class {
    DP_SIGNED = 0,
    DP_UNSIGNED = 1,
    DP_FLOAT = 2,
    DP_BFLOAT = 4,
    DP_COMPLEX = 5,
    DP_BOOLEAN = 6
} dp_type_class;

typedef struct dp_type {
    const char *name;
    dp_type_class type_class;
    size_t size;
} dp_type;

#define DP_TYPES (DEVPOOL_BOOL + 1)
extern const dp_type dp_types[DP_TYPES];

#endif
