/* A context helper of one's own: a pool over memory that forked children share. */
#include <devpool/devpool.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static devpool_status shared_info(void *state, size_t *free_bytes, size_t *total_bytes)
{
    (void)state;
    *free_bytes = (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    *total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    return DEVPOOL_OK;
}

static devpool_status shared_allocate(void *state, size_t size, void **ptr)
{
    (void)state;
    *ptr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return *ptr == MAP_FAILED ? DEVPOOL_ERROR_OUT_OF_MEMORY : DEVPOOL_OK;
}

static devpool_status shared_free(void *state, void *ptr, size_t size)
{
    (void)state;
    return munmap(ptr, size) ? DEVPOOL_ERROR_SYSTEM : DEVPOOL_OK;
}

/* mmap takes whole pages, so that is what the limits are charged. */
static size_t shared_footprint(void *state, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    (void)state;
    return (size + page - 1) / page * page;
}

int main(void)
{
    const devpool_context shared = {.struct_size = sizeof shared,
                                    .flags = DEVPOOL_CONTEXT_HOST,
                                    .alignment = 64,
                                    .memory_info = shared_info,
                                    .allocate = shared_allocate,
                                    .free = shared_free,
                                    .footprint = shared_footprint};
    devpool_pool *pool;
    void *block;
    if (devpool_context_register("shared", &shared, NULL) ||
        devpool_default_pool("shared", &pool) ||
        devpool_pool_alloc(pool, sizeof(int), DEVPOOL_NO_STREAM, &block)) {
        fprintf(stderr, "%s\n", devpool_last_error());
        return 1;
    }
    int *answer = block;
    if (fork() == 0) {
        *answer = 42;
        _exit(0);
    }
    wait(NULL);
    printf("the child wrote %d\n", *answer);
    return devpool_pool_free(pool, block, DEVPOOL_NO_STREAM) != DEVPOOL_OK;
}
