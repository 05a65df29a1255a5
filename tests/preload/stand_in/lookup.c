/* The stand-in's cuGetProcAddress. Like the driver's, it gives the library's exported functions. */
#include "stand_in.h"
#include <dlfcn.h>
#include <string.h>

/* Where a name has gained a suffix. As drivers 575 and 595 answer, but for the last. */
static const struct form {
    const char *name, *suffix;
    int since;
} forms[] = {
    {"cuGetProcAddress", "_v2", 12000},
    {"cuDeviceGetUuid", "_v2", 11040},
    {"cuDeviceTotalMem", "_v2", 3020},
    {"cuDevicePrimaryCtxRelease", "_v2", 11000},
    {"cuDevicePrimaryCtxReset", "_v2", 11000},
    {"cuCtxCreate", "_v2", 3020},
    {"cuCtxCreate", "_v3", 11040},
    {"cuCtxCreate", "_v4", 12050},
    {"cuCtxDestroy", "_v2", 4000},
    {"cuCtxPushCurrent", "_v2", 4000},
    {"cuCtxPopCurrent", "_v2", 4000},
    {"cuStreamDestroy", "_v2", 4000},
    {"cuStreamBeginCapture", "_v2", 10010},
    {"cuMemGetInfo", "_v2", 3020},
    {"cuMemAlloc", "_v2", 3020},
    {"cuMemAllocPitch", "_v2", 3020},
    {"cuMemAllocHost", "_v2", 3020},
    {"cuMemFree", "_v2", 3020},
    {"cuMemGetAddressRange", "_v2", 3020},
    {"cuArrayCreate", "_v2", 3020},
    {"cuArray3DCreate", "_v2", 3020},
    {"cuGraphAddNode", "_v2", 12030},
    {"cuMemAlloc", "_v3", 99000},
};

/* Where the caller keeps what it looked up. */
static struct lookup {
    const char *name;
    void **place;
} lookups[2048];
static int lookup_count;

static CUresult unsupported(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Through libc's own dlsym, past any hook. */
static void *own(const char *name, const char *suffix, const char *form)
{
    char symbol[128];
    void *(*find)(void *, const char *) = dlsym(dlopen("libdl.so.2", RTLD_LAZY), "dlsym");
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    snprintf(symbol, sizeof symbol, "%s%s%s", name, suffix, form);
    return find(self, symbol);
}

API(GetProcAddress_v2, const char *name, void **function, int version, cuuint64_t flags,
    CUdriverProcAddressQueryResult *found)
{
    const char *suffix = "";
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++)
        if (!strcmp(forms[i].name, name) && forms[i].since <= version)
            suffix = forms[i].suffix;
    *function =
        flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? own(name, suffix, "_ptsz") : NULL;
    if (!*function && !(*function = own(name, suffix, "")) && !strncmp(name, "cu", 2))
        *function = (void *)unsupported;
    if (found)
        *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    if (getenv("STAND_IN_REPORT") && lookup_count < 2048)
        lookups[lookup_count++] = (struct lookup){name, function};
    return CUDA_SUCCESS;
}

API(GetProcAddress, const char *name, void **function, int version, cuuint64_t flags)
{
    api_GetProcAddress_v2(name, function, version, flags, NULL);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* cudart stops soon after cuInit, for lack of the driver's private tables. By then it has filled
 * its own table of functions; this tells which library each entry points into. */
void report_lookups(void)
{
    Dl_info table, function;
    for (const struct lookup *l = lookups; l < lookups + lookup_count; l++)
        if (dladdr(l->place, &table) && dladdr(*l->place, &function))
            printf("%s %s\n", l->name, basename(function.dli_fname));
}
