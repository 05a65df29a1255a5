/* What the tests of queues, buffers and workspaces share. Each fails the case if its call fails. */
#ifndef TESTS_BUFFER_FIXTURE_H
#define TESTS_BUFFER_FIXTURE_H

#include "support.h"
#include <devpool/dlpack.h>
#include <devpool/workspace.h>
#include <string.h>

#define HOST DEVPOOL_HOST
#define DEVICE DEVPOOL_DEVICE
#define READ DEVPOOL_READ
#define WRITE DEVPOOL_WRITE
#define READ_WRITE DEVPOOL_READ_WRITE

/* Selects card 0 of two simulated ones, or of the real ones, and sets its limit. */
void begin(size_t limit);

/* Expects no faults, and that no default pool has a live block. */
void end(void);

devpool_queue *new_queue(void);
devpool_stream stream_of(devpool_queue *queue); /* NULL is the active queue */
devpool_pool *pool_of(const char *device);

/* A buffer of bytes on the card. */
devpool_buffer *new_buffer(size_t size);
devpool_buffer *new_buffer_with(size_t size, devpool_buffer_options options);
devpool_buffer_info info_of(devpool_buffer *buffer);

void *acquire(devpool_buffer *buffer, devpool_side side, unsigned access, devpool_queue *queue);

/* These acquire, set or check every byte, and release. On the device a kernel does it. */
void set_on(devpool_side side, devpool_buffer *buffer, unsigned char byte, devpool_queue *queue);
void check_on(devpool_side side, devpool_buffer *buffer, unsigned char byte, devpool_queue *queue);
void set_part(devpool_side side, devpool_buffer *buffer, size_t offset, size_t count,
              unsigned char byte, devpool_queue *queue);
void check_part(devpool_side side, devpool_buffer *buffer, size_t offset, size_t count,
                unsigned char byte, devpool_queue *queue);

bool all_bytes(const void *ptr, size_t size, unsigned char byte);
uint64_t pattern_of(unsigned char byte);

#endif
