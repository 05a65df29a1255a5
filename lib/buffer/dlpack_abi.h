/* The layout of DLPack's tensors, which is fixed within major version 1. */
#ifndef DP_BUFFER_DLPACK_ABI_H
#define DP_BUFFER_DLPACK_ABI_H

#include <stdint.h>

enum {
    DP_DL_CPU = 1,
    DP_DL_CUDA = 2,
    DP_DL_CUDA_HOST = 3,
    DP_DL_ROCM = 10,
    DP_DL_ROCM_HOST = 11,
    DP_DL_EXTENSION = 12
};

#define DP_DL_MAJOR 1
#define DP_DL_READ_ONLY 0x1u

typedef struct dp_dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dp_dl_tensor;

typedef struct dp_dl_legacy {
    dp_dl_tensor tensor;
    void *context;
    void (*deleter)(struct dp_dl_legacy *self);
} dp_dl_legacy;

typedef struct dp_dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dp_dl_versioned *self);
    uint64_t flags;
    dp_dl_tensor tensor;
} dp_dl_versioned;

#endif
