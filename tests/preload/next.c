/* Built twice, as two libraries in a row. Each asks dlsym questions that depend on who asks. */
#include <dlfcn.h>
#include <stddef.h>

#define EXPORTED __attribute__((visibility("default")))
#ifndef POSITION
#define POSITION 2
#endif

EXPORTED int position(void)
{
    return POSITION;
}

/* Volatile, or the call would become a jump, and the caller would be the one who asks. */
EXPORTED int position_found(void *handle)
{
    int (*volatile found)(void) = (int (*)(void))dlsym(handle, "position");
    return found ? found() : 0;
}
