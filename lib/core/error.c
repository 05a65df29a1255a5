#include "core/error.h"

#include "core/lock.h"
#include "core/size.h"
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[DP_MESSAGE_MAX];

DP_FORK_SAFE_MUTEX(log_lock, DP_LAYER_CORE);
static devpool_log_hook log_hook;
static void *log_arg;
static atomic_int log_level = DEVPOOL_LOG_WARNING;

const char *devpool_version(void)
{
    return PACKAGE_VERSION;
}

const char *devpool_status_string(devpool_status status)
{
    static const char *const words[] = {
        [DEVPOOL_OK] = "success",
        [DEVPOOL_ERROR_OUT_OF_MEMORY] = "out of memory",
        [DEVPOOL_ERROR_INVALID] = "invalid argument",
        [DEVPOOL_ERROR_BAD_POINTER] = "not a live block",
        [DEVPOOL_ERROR_CONFIG] = "unreadable setting",
        [DEVPOOL_ERROR_NO_DEVICE] = "no such device",
        [DEVPOOL_ERROR_UNSUPPORTED] = "not supported",
        [DEVPOOL_ERROR_DRIVER] = "driver error",
        [DEVPOOL_ERROR_CAPTURE] = "not possible during graph capture",
        [DEVPOOL_ERROR_FORKED] = "GPU used in a forked child",
        [DEVPOOL_ERROR_BUSY] = "still in use",
        [DEVPOOL_ERROR_SYSTEM] = "system error",
    };
    return (size_t)status < sizeof words / sizeof *words ? words[status] : "unknown status";
}

const char *devpool_last_error(void)
{
    return last_error;
}

void dp_make_printable(char *text)
{
    for (unsigned char *c = (unsigned char *)text; *c; c++) {
        if (c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0) /* C1 controls in UTF-8 */
            c[0] = c[1] = '?';
        else if (*c < 0x20 || *c == 0x7f)
            *c = '?';
    }
}

void dp_set_error(const char *format, ...)
{
    char message[DP_MESSAGE_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    dp_make_printable(message);
    memcpy(last_error, message, strlen(message) + 1);
}

void dp_error_save(char *kept)
{
    memcpy(kept, last_error, strlen(last_error) + 1);
}

void dp_error_restore(const void *kept)
{
    memcpy(last_error, kept, strlen(kept) + 1);
}

void devpool_set_log_hook(devpool_log_hook hook, void *arg)
{
    DP_LOCK_UNTIL_END(&log_lock);
    log_hook = hook;
    log_arg = arg;
}

void dp_log_set_level(int level)
{
    log_level = level;
}

static void default_hook(void *arg, devpool_log_level level, const char *message)
{
    static const char *const names[] = {"", "error", "warning", "info"};
    (void)arg;
    fprintf(stderr, "devpool: %s: %s\n", names[level], message);
}

void dp_log(devpool_log_level level, const char *format, ...)
{
    DP_ASSERT(!dp_locks_held);
    if ((int)level > log_level)
        return;
    char message[DP_MESSAGE_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    dp_make_printable(message);

    DP_LOCK_UNTIL_END(&log_lock);
    (log_hook ? log_hook : default_hook)(log_arg, level, message);
}

static devpool_status struct_size(const void *theirs, const char *type, size_t *size)
{
    if (!theirs)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the %s is NULL", type);
    memcpy(size, theirs, sizeof *size);
    if (*size < sizeof *size || *size > 64 * DP_KIB)
        return dp_fail(DEVPOOL_ERROR_INVALID, "struct_size is %zu: set it to sizeof(%s)", *size,
                       type);
    return DEVPOOL_OK;
}

devpool_status dp_struct_read(void *ours, size_t our_size, const void *theirs, const char *type)
{
    size_t size;
    DP_TRY(struct_size(theirs, type, &size));
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                           "the %s sets a field that is newer than this library, devpool %s", type,
                           PACKAGE_VERSION);
    memset(ours, 0, our_size);
    memcpy(ours, theirs, dp_min(size, our_size));
    return DEVPOOL_OK;
}

devpool_status dp_struct_write(void *theirs, const void *ours, size_t our_size, const char *type)
{
    size_t size;
    DP_TRY(struct_size(theirs, type, &size));
    memset(theirs, 0, size);
    memcpy(theirs, ours, dp_min(size, our_size));
    memcpy(theirs, &size, sizeof size);
    return DEVPOOL_OK;
}
