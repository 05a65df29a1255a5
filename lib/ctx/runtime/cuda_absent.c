/* Takes the place of cuda.c in a build without the toolkit. Nothing gets past `start`. */
#include "core/error.h"
#include "ctx/runtime/runtime.h"

static devpool_status start(int *gpus)
{
    *gpus = 0;
    return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no GPU: devpool was built without CUDA");
}

const dp_runtime dp_cuda_table = {.start = start};
