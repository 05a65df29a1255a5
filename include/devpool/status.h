/* Status codes, error messages and the log hook. */
#ifndef DEVPOOL_STATUS_H
#define DEVPOOL_STATUS_H

#ifdef __cplusplus
extern "C" {
#endif

#define DEVPOOL_API __attribute__((visibility("default")))

/* What every call returns. A failed call changes nothing and writes no output. */
typedef enum devpool_status {
    DEVPOOL_OK = 0,
    DEVPOOL_ERROR_OUT_OF_MEMORY = 1, /* a limit or the device refused */
    DEVPOOL_ERROR_INVALID = 2,       /* a bad argument */
    DEVPOOL_ERROR_BAD_POINTER = 3,   /* not the start of a live block */
    DEVPOOL_ERROR_CONFIG = 4,        /* an environment variable cannot be read */
    DEVPOOL_ERROR_NO_DEVICE = 5,
    DEVPOOL_ERROR_UNSUPPORTED = 6,
    DEVPOOL_ERROR_DRIVER = 7,  /* the driver or a context helper failed */
    DEVPOOL_ERROR_CAPTURE = 8, /* not possible while a graph capture is open */
    DEVPOOL_ERROR_FORKED = 9,  /* a GPU was used in a forked child */
    DEVPOOL_ERROR_BUSY = 10,   /* the object is still in use */
    DEVPOOL_ERROR_SYSTEM = 11  /* the operating system refused */
} devpool_status;

/* The library's version, such as "0.1.0". The string is static. */
DEVPOOL_API const char *devpool_version(void);

/* A few words for a status. The string is static. */
DEVPOOL_API const char *devpool_status_string(devpool_status status);

/* Why this thread's last call failed. Valid until the thread's next devpool call. */
DEVPOOL_API const char *devpool_last_error(void);

typedef enum devpool_log_level {
    DEVPOOL_LOG_ERROR = 1,
    DEVPOOL_LOG_WARNING = 2,
    DEVPOOL_LOG_INFO = 3
} devpool_log_level;

/* Runs on any thread, possibly under the library's locks: it must not call devpool. */
typedef void (*devpool_log_hook)(void *arg, devpool_log_level level, const char *message);

/* Sends the messages that DEVPOOL_LOG lets through to `hook`. NULL restores the default hook,
 * which writes to standard error. Thread-safe; on return the old hook is no longer running. */
DEVPOOL_API void devpool_set_log_hook(devpool_log_hook hook, void *arg);

#ifdef __cplusplus
}
#endif
#endif
