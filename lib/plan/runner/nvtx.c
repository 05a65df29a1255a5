/* NVTX 3 is only headers. A profiler names its library in the environment, and the first call loads
 * it; without one, every call is a test of a null pointer. */
#include "plan/runner/runner.h"

#if defined(HAVE_CUDA) && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

void dp_nvtx_push(const char *name)
{
    nvtxRangePushA(name);
}

void dp_nvtx_pop(void)
{
    nvtxRangePop();
}
#else
void dp_nvtx_push(const char *name)
{
    (void)name;
}

void dp_nvtx_pop(void)
{
}
#endif
