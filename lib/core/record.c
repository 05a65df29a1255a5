/* Checksummed records in a shared file. */
#include "core/shared_file.h"
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define READ_ATTEMPTS 4

typedef struct record_head {
    uint64_t size, checksum;
} record_head;
_Static_assert(sizeof(record_head) == DP_RECORD_OVERHEAD, "the header says so");

/* FNV-1a. */
static uint64_t checksum(const unsigned char *bytes, size_t size)
{
    uint64_t sum = 0xcbf29ce484222325u;
    while (size--)
        sum = (sum ^ *bytes++) * 0x100000001b3u;
    return sum;
}

bool dp_record_write(const dp_shared_file *file, off_t at, const void *bytes, size_t size)
{
    struct rlimit most;
    if (!getrlimit(RLIMIT_FSIZE, &most) && (rlim_t)at + DP_RECORD_OVERHEAD + size > most.rlim_cur) {
        errno = EFBIG; /* the write would raise SIGXFSZ */
        return false;
    }
    record_head head = {size, checksum(bytes, size)};
    struct iovec parts[] = {{&head, sizeof head}, {(void *)bytes, size}};
    return pwritev(file->fd, parts, 2, at) == (ssize_t)(sizeof head + size);
}

/* A read beside a write may be torn, so a bad one is tried again. */
static bool read_checked(const dp_shared_file *file, off_t at, void *bytes, size_t size)
{
    record_head head;
    struct iovec parts[] = {{&head, sizeof head}, {bytes, size}};
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        if (preadv(file->fd, parts, 2, at) != (ssize_t)(sizeof head + size) || head.size != size)
            return false;
        if (head.checksum == checksum(bytes, size))
            return true;
        sched_yield();
    }
    return false;
}

void *dp_record_read(const dp_shared_file *file, off_t at, size_t most, size_t *size)
{
    record_head head;
    struct stat about;
    if (pread(file->fd, &head, sizeof head, at) != sizeof head || head.size > most ||
        fstat(file->fd, &about) || head.size > (uint64_t)about.st_size)
        return NULL;
    char *bytes = calloc(1, head.size + 1);
    if (bytes && read_checked(file, at, bytes, head.size)) {
        *size = head.size;
        return bytes;
    }
    free(bytes);
    return NULL;
}

bool dp_record_read_exactly(const dp_shared_file *file, off_t at, void *bytes, size_t size)
{
    char copy[2048];
    if (size > sizeof copy || !read_checked(file, at, copy, size))
        return false;
    memcpy(bytes, copy, size);
    return true;
}
