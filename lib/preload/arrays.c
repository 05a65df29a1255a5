/* Arrays, which are counted. */
#include "preload/holdings.h"

/* For when the driver does not say: the tiles that arrays are laid out in. */
#define TILE_ROW_BYTES 64
#define TILE_ROWS 8
#define WIDEST_ELEMENT 16

typedef struct shape {
    CUDA_ARRAY3D_DESCRIPTOR size;
    unsigned levels;
} shape;

static size_t element_bytes(const CUDA_ARRAY3D_DESCRIPTOR *d)
{
    switch (d->Format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return d->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2 * d->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4 * d->NumChannels;
    default:
        return WIDEST_ELEMENT;
    }
}

/* 0 for a shape that no driver takes. */
static size_t estimate(shape s)
{
    CUDA_ARRAY3D_DESCRIPTOR *d = &s.size;
    bool layered = d->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    double bytes = 0;
    if (d->Width > DP_GIB || d->Height > DP_GIB || d->Depth > DP_GIB || d->NumChannels > 4)
        return 0;
    for (unsigned level = 0; d->Width && level < dp_min(dp_max(s.levels, 1), 32); level++) {
        size_t row = dp_round_up(dp_max(d->Width >> level, 1) * element_bytes(d), TILE_ROW_BYTES);
        size_t rows = d->Height ? dp_round_up(dp_max(d->Height >> level, 1), TILE_ROWS) : 1;
        bytes += (double)row * (double)rows * (double)dp_max(d->Depth >> (layered ? 0 : level), 1);
    }
    return bytes < (double)DP_LARGEST_REQUEST ? (size_t)bytes : 0;
}

/* The driver tells the size only of an array whose memory is to be mapped later. That takes none.
 */
static size_t size_of(shape s, int card)
{
    CUDA_ARRAY_MEMORY_REQUIREMENTS needs = {0};
    CUmipmappedArray twin;
    s.size.Flags |= CUDA_ARRAY3D_DEFERRED_MAPPING;
    CUstreamCaptureMode mode = dp_relax();
    if (dp_next.MipmappedArrayCreate(&twin, &s.size, s.levels) == CUDA_SUCCESS) {
        dp_next.MipmappedArrayGetMemoryRequirements(&needs, twin, card);
        dp_next.MipmappedArrayDestroy(twin);
    }
    dp_unrelax(mode);
    return needs.size ? needs.size : estimate(s);
}

/* Leaves `block` NULL for an array that takes no memory, or that the driver will refuse. */
static CUresult prepare(shape s, void *caller, dp_held **block)
{
    dp_held model = {.kind = DP_BLOCK_ARRAY};
    bool is_own;
    int card;
    if (s.size.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) ||
        !dp_hooks_active() || !dp_context_current(&model.context, &card, &is_own) ||
        !(model.asked = model.size = size_of(s, card)))
        return CUDA_SUCCESS;
    CUresult result = dp_account_open(card, &model.account);
    if (result != CUDA_SUCCESS)
        return result;
    const dp_device *device = model.account->subject.device;
    model.charged = device->context.footprint(device->state, model.size);
    model.site = dp_account_site(model.account, caller);
    return dp_held_prepare(&model, block);
}

#define CREATE(handle, description, shape, call)                                                   \
    dp_held *block = NULL;                                                                         \
    dp_shortage shortage = {0};                                                                    \
    CUresult result =                                                                              \
        (handle) && (description) ? prepare(shape, DP_CALLER, &block) : CUDA_SUCCESS;              \
    if (result != CUDA_SUCCESS || !block)                                                          \
        return result ? result : (call);                                                           \
    do                                                                                             \
        result = (call);                                                                           \
    while (dp_account_relieve(block->account, result, block->charged, &shortage));                 \
    return dp_held_commit(block, result, result ? 0 : (uintptr_t)(*(handle)), NULL)

static shape flat(const CUDA_ARRAY_DESCRIPTOR *d)
{
    return (shape){{.Width = d->Width,
                    .Height = d->Height,
                    .Format = d->Format,
                    .NumChannels = d->NumChannels},
                   1};
}

CUresult dp_hook_ArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *d)
{
    CREATE(array, d, flat(d), dp_next.ArrayCreate_v2(array, d));
}

CUresult dp_hook_Array3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *d)
{
    CREATE(array, d, ((shape){*d, 1}), dp_next.Array3DCreate_v2(array, d));
}

CUresult dp_hook_MipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *d,
                                      unsigned levels)
{
    CREATE(array, d, ((shape){*d, levels}), dp_next.MipmappedArrayCreate(array, d, levels));
}

static dp_held *withdraw(const void *array)
{
    return dp_hooks_active() ? dp_held_withdraw(DP_BLOCK_ARRAY, (uintptr_t)array, NULL) : NULL;
}

CUresult dp_hook_ArrayDestroy(CUarray array)
{
    dp_held *block = withdraw(array);
    return dp_held_finish(block, dp_next.ArrayDestroy(array));
}

CUresult dp_hook_MipmappedArrayDestroy(CUmipmappedArray array)
{
    dp_held *block = withdraw(array);
    return dp_held_finish(block, dp_next.MipmappedArrayDestroy(array));
}
