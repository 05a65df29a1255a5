/* Reporting failures and logging. */
#ifndef DP_CORE_ERROR_H
#define DP_CORE_ERROR_H

#include <devpool/status.h>
#include <stddef.h>

#define DP_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define DP_MESSAGE_MAX 768

/* Sets this thread's last error. The arguments may include the previous one. */
void dp_set_error(const char *format, ...) DP_PRINTF(1) __attribute__((cold));

/* Sets the last error and gives `status`. */
#define dp_fail(status, ...) (dp_set_error(__VA_ARGS__), (status))
#define dp_fail_metadata() dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "no host memory for metadata")
#define dp_fail_null(name) dp_fail(DEVPOOL_ERROR_INVALID, "%s: %s is NULL", __func__, name)

/* Returns from the calling function if `call` fails. */
#define DP_TRY(call)                                                                               \
    do {                                                                                           \
        devpool_status tried_ = (call);                                                            \
        if (tried_ != DEVPOOL_OK)                                                                  \
            return tried_;                                                                         \
    } while (0)

/* Puts the last error back as it is now, at the end of the enclosing block. */
#define DP_KEEP_LAST_ERROR()                                                                       \
    char kept_error_[DP_MESSAGE_MAX] __attribute__((cleanup(dp_error_restore)));                   \
    dp_error_save(kept_error_)
void dp_error_save(char *kept);
void dp_error_restore(const void *kept);

/* The hook may block, so no pool's lock may be held. */
void dp_log(devpool_log_level level, const char *format, ...) DP_PRINTF(2);

/* Messages above this level are dropped; 0 drops all. */
void dp_log_set_level(int level);

/* Replaces control characters, so that users' text stays text on a terminal. */
void dp_make_printable(char *text);

/* Copy between our version of a public struct and the caller's, which may be older or newer. Both
 * start with struct_size. Reading zeroes the fields that the caller lacks. */
devpool_status dp_struct_read(void *ours, size_t our_size, const void *theirs, const char *type);
devpool_status dp_struct_write(void *theirs, const void *ours, size_t our_size, const char *type);

#endif
