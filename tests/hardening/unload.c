/* Usage: unload LIBRARY. Closes a library that holds devpool while its thread runs and a block is
 * live, and opens it again. */
#include <devpool/pool.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CALL(library, name, ...) ((__typeof__(name) *)dlsym(library, #name))(__VA_ARGS__)

int main(int argc, char **argv)
{
    devpool_pool *pool, *again;
    void *block, *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library || CALL(library, devpool_default_pool, "cpu", &pool) ||
        CALL(library, devpool_pool_alloc, pool, 100, NULL, &block) || dlclose(library))
        return 2;
    memcpy(block, "kept", 5);
    usleep(300000); /* the thread wakes several times while a trace is being recorded */
    if (fork() == 0)
        _exit(0);
    int status = -1;
    wait(&status);

    if (status || !(library = dlopen(argv[1], RTLD_NOW)) ||
        CALL(library, devpool_default_pool, "cpu", &again) || again != pool)
        return 3;
    puts(block);
    return CALL(library, devpool_pool_free, pool, block, NULL) || dlclose(library);
}
