/* Waiting and waking, through a shared file's futex or a word of the process's own. */
#include "core/lock.h"
#include "core/shared_file.h"
#include "core/size.h"
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

uint32_t dp_futex_read(const dp_shared_file *file)
{
    uint32_t count = 0;
    return pread(file->fd, &count, sizeof count, offsetof(dp_shared_file_header, futex)) > 0 ? count
                                                                                             : 0;
}

uint32_t dp_futex_signal(const dp_shared_file *file)
{
    if (syscall(SYS_futex, file->futex, FUTEX_WAKE_OP, INT_MAX, NULL, file->futex,
                FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0)) >= 0)
        return dp_futex_read(file);
    /* Those who cannot be woken still look at the count now and then. */
    uint32_t count = dp_futex_read(file) + 1;
    return pwrite(file->fd, &count, sizeof count, offsetof(dp_shared_file_header, futex)) > 0
               ? count
               : 0;
}

void dp_futex_wait(const dp_shared_file *file, uint32_t heard, long milliseconds)
{
    struct timespec span = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    if (!syscall(SYS_futex, file->futex, FUTEX_WAIT, heard, &span) || errno == ETIMEDOUT)
        return;
    /* A truncated file can show the kernel another count than a read gives. */
    dp_sleep_us(errno == EAGAIN ? 200 : (long)dp_min((size_t)milliseconds, 50) * 1000);
}

bool dp_shared_file_add(const dp_shared_file *file, off_t at, unsigned shift)
{
    if (!file->futex)
        return false;
    char *word = (char *)file->futex - offsetof(dp_shared_file_header, futex) + at;
    unsigned operation = (unsigned)(FUTEX_OP_ADD | FUTEX_OP_OPARG_SHIFT) << 28 | shift << 12;
    return syscall(SYS_futex, word, FUTEX_WAKE_OP, 0, NULL, word, operation) >= 0;
}

void dp_word_wait(_Atomic uint32_t *word, uint32_t value, uint64_t microseconds)
{
    struct timespec span = {(time_t)(microseconds / 1000000),
                            (long)(microseconds % 1000000) * 1000};
    syscall(SYS_futex, word, FUTEX_WAIT, value, &span);
}

void dp_word_wake(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX);
}
