#include "buffer/type.h"

const dp_type dp_types[DP_TYPES] = {
    [DEVPOOL_UINT8] = {"uint8", DP_UNSIGNED, 1},
    [DEVPOOL_UINT16] = {"uint16", DP_UNSIGNED, 2},
    [DEVPOOL_UINT32] = {"uint32", DP_UNSIGNED, 4},
    [DEVPOOL_UINT64] = {"uint64", DP_UNSIGNED, 8},
    [DEVPOOL_INT8] = {"int8", DP_SIGNED, 1},
    [DEVPOOL_INT16] = {"int16", DP_SIGNED, 2},
    [DEVPOOL_INT32] = {"int32", DP_SIGNED, 4},
    [DEVPOOL_INT64] = {"int64", DP_SIGNED, 8},
    [DEVPOOL_FLOAT16] = {"float16", DP_FLOAT, 2},
    [DEVPOOL_BFLOAT16] = {"bfloat16", DP_BFLOAT, 2},
    [DEVPOOL_FLOAT32] = {"float32", DP_FLOAT, 4},
    [DEVPOOL_FLOAT64] = {"float64", DP_FLOAT, 8},
    [DEVPOOL_COMPLEX64] = {"complex64", DP_COMPLEX, 8},
    [DEVPOOL_COMPLEX128] = {"complex128", DP_COMPLEX, 16},
    [DEVPOOL_BOOL] = {"bool", DP_BOOLEAN, 1},
};

size_t devpool_type_size(devpool_type type)
{
    return (unsigned)type < DP_TYPES ? dp_types[type].size : 0;
}
