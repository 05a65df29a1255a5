#include "buffer/fixture.h"

void begin(size_t limit)
{
    setenv("DEVPOOL_SIM_CARDS", "2", 0);
    OK(work->select(0));
    OK(devpool_limit_set(gpu, limit));
}

void end(void)
{
    expect_no_faults();
    const char *devices[] = {gpu, "pinned", "cpu", on_gpu ? gpu : "sim:1"};
    for (size_t i = 0; i < COUNT(devices); i++) {
        ck_assert_uint_eq(stats_of(pool_of(devices[i])).live_blocks, 0);
        check_pool(pool_of(devices[i]));
    }
}

devpool_queue *new_queue(void)
{
    devpool_queue *queue = NULL;
    OK(devpool_queue_create(gpu, DEVPOOL_PRIORITY_NORMAL, &queue));
    return queue;
}

devpool_stream stream_of(devpool_queue *queue)
{
    if (!queue)
        OK(devpool_queue_active(gpu, &queue));
    return devpool_queue_stream(queue);
}

devpool_pool *pool_of(const char *device)
{
    devpool_pool *pool = NULL;
    OK(devpool_default_pool(device, &pool));
    return pool;
}

devpool_buffer *new_buffer_with(size_t size, devpool_buffer_options options)
{
    devpool_buffer *buffer = NULL;
    options.struct_size = sizeof options;
    OK(devpool_buffer_create(gpu, DEVPOOL_UINT8, size, &options, &buffer));
    return buffer;
}

devpool_buffer *new_buffer(size_t size)
{
    return new_buffer_with(size, (devpool_buffer_options){0});
}

devpool_buffer_info info_of(devpool_buffer *buffer)
{
    devpool_buffer_info info = {.struct_size = sizeof info};
    OK(devpool_buffer_get_info(buffer, &info));
    return info;
}

void *acquire(devpool_buffer *buffer, devpool_side side, unsigned access, devpool_queue *queue)
{
    void *ptr = NULL;
    OK(devpool_buffer_acquire(buffer, side, access, queue, &ptr));
    return ptr;
}

bool all_bytes(const void *ptr, size_t size, unsigned char byte)
{
    const unsigned char *bytes = ptr;
    return !size || (*bytes == byte && !memcmp(bytes, bytes + 1, size - 1));
}

uint64_t pattern_of(unsigned char byte)
{
    return byte * 0x0101010101010101u;
}

void set_part(devpool_side side, devpool_buffer *buffer, size_t offset, size_t count,
              unsigned char byte, devpool_queue *queue)
{
    void *ptr = NULL;
    OK(devpool_buffer_acquire_range(buffer, side, WRITE, offset, count, queue, &ptr));
    if (side == HOST)
        memset(ptr, byte, count);
    else
        OK(work->fill(stream_of(queue), ptr, count, pattern_of(byte)));
    OK(devpool_buffer_release(buffer, ptr, queue));
}

void check_part(devpool_side side, devpool_buffer *buffer, size_t offset, size_t count,
                unsigned char byte, devpool_queue *queue)
{
    void *ptr = NULL;
    OK(devpool_buffer_acquire_range(buffer, side, READ, offset, count, queue, &ptr));
    if (side == HOST)
        EXPECT(all_bytes(ptr, count, byte));
    else
        OK(work->check(stream_of(queue), ptr, count, pattern_of(byte)));
    OK(devpool_buffer_release(buffer, ptr, queue));
}

void set_on(devpool_side side, devpool_buffer *buffer, unsigned char byte, devpool_queue *queue)
{
    set_part(side, buffer, 0, info_of(buffer).length, byte, queue);
}

void check_on(devpool_side side, devpool_buffer *buffer, unsigned char byte, devpool_queue *queue)
{
    check_part(side, buffer, 0, info_of(buffer).length, byte, queue);
}
