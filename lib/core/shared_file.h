/* The files in DEVPOOL_DIR that processes share.
 *
 * Whoever uses a file holds a record lock in it. The kernel drops that at any kind of death, and it
 * needs no process id. So a file without locks is litter.
 *
 * Files are read and written with system calls, so one that is truncated cannot raise SIGBUS. The
 * one mapping, of the futex, is touched only by the kernel. */
#ifndef DP_CORE_SHARED_FILE_H
#define DP_CORE_SHARED_FILE_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define DP_SHARED_FILE_NAME_MAX 256
#define DP_SHARED_FILE_VERSION 1

/* How every version's files begin. */
typedef struct dp_shared_file_header {
    char magic[8];
    uint32_t version;
    uint32_t futex; /* counts the signals */
} dp_shared_file_header;

/* A zeroed one is closed. */
typedef struct dp_shared_file {
    bool is_open;
    int fd;
    uint32_t *futex;
    dev_t device;
    ino_t inode;
    uid_t owner;
} dp_shared_file;

/* "devpool.u1000.KIND.REST", with "g100" under DEVPOOL_UNIX_GROUP. */
void dp_shared_file_name(char name[DP_SHARED_FILE_NAME_MAX], const char *kind, const char *rest);

/* The event log of the owner of the file `beside`, or with NULL this process's:
 * "devpool-events.u1000.v1". A log needs no locks to stay: no version's sweep takes such a name. */
void dp_shared_file_name_log(char name[DP_SHARED_FILE_NAME_MAX], const char *beside);
bool dp_shared_file_is_log(const char *name);

/* The REST of a name of this kind, or NULL. */
const char *dp_shared_file_rest(const char *name, const char *kind);

/* Opens a plain file that belongs to the user or Unix group in its name, and to nobody else.
 * Errors: SYSTEM, with errno ENOENT if there is none. */
devpool_status dp_shared_file_open(const char *name, dp_shared_file *file);

/* Makes the file if it is missing, and takes a lock with `take_seat`, which keeps the file from
 * being swept away. That fails with BUSY to have it tried again. */
devpool_status dp_shared_file_join(const char *name,
                                   devpool_status (*take_seat)(const dp_shared_file *file,
                                                               void *arg),
                                   void *arg, dp_shared_file *file);

void dp_shared_file_close(dp_shared_file *file);

typedef enum dp_shared_file_state {
    DP_SHARED_FILE_GOOD,
    DP_SHARED_FILE_REMOVED, /* it still works for those who have it open */
    DP_SHARED_FILE_LOST     /* the program has closed the descriptor, and may have reused it */
} dp_shared_file_state;
dp_shared_file_state dp_shared_file_check(const dp_shared_file *file);

/* The version in the header, or 0 if that is damaged. */
uint32_t dp_shared_file_version(const dp_shared_file *file);
bool dp_shared_file_write_header(const dp_shared_file *file);

/* record.c */
#define DP_RECORD_OVERHEAD 16

/* Records carry their length and a checksum, so a torn or damaged one is never taken as read. The
 * caller frees the result, which has a NUL after it; NULL if there is no good record. */
bool dp_record_write(const dp_shared_file *file, off_t at, const void *bytes, size_t size);
void *dp_record_read(const dp_shared_file *file, off_t at, size_t most, size_t *size);
/* The same for a record whose size is known. Writes `bytes` only on success. */
bool dp_record_read_exactly(const dp_shared_file *file, off_t at, void *bytes, size_t size);

/* futex.c. Wakes all who wait, and gives the futex's new count. */
uint32_t dp_futex_signal(const dp_shared_file *file);
uint32_t dp_futex_read(const dp_shared_file *file);
/* Sleeps while the count is `heard`, for at most `milliseconds`. */
void dp_futex_wait(const dp_shared_file *file, uint32_t heard, long milliseconds);

/* Adds 2 to the power `shift` to the word at `at`, in the file's first page, in one step. */
bool dp_shared_file_add(const dp_shared_file *file, off_t at, unsigned shift);

/* Waiting for a word of the process's own memory. */
void dp_word_wait(_Atomic uint32_t *word, uint32_t value, uint64_t microseconds);
void dp_word_wake(_Atomic uint32_t *word);

typedef enum dp_lock_owner {
    /* Others see its process id. But it goes when the process closes any descriptor of the file. */
    DP_LOCK_OF_PROCESS,
    /* It lasts until dp_shared_file_close, whatever the program closes. A forked child must call
     * that.
     */
    DP_LOCK_OF_OPENING
} dp_lock_owner;

/* None of these waits. A length of 0 reaches to the end of all offsets. */
bool dp_shared_file_lock_as(const dp_shared_file *file, dp_lock_owner owner, off_t start,
                            off_t length);
void dp_shared_file_unlock_as(const dp_shared_file *file, dp_lock_owner owner, off_t start,
                              off_t length);

static inline bool dp_shared_file_lock(const dp_shared_file *file, off_t start, off_t length)
{
    return dp_shared_file_lock_as(file, DP_LOCK_OF_PROCESS, start, length);
}

typedef struct dp_found_lock {
    off_t start, length;
    pid_t pid; /* as this process sees it; 0 in another PID namespace, or for an opening's */
} dp_found_lock;
/* Finds some lock in the range, other than this opening's. */
bool dp_shared_file_find_lock(const dp_shared_file *file, off_t start, off_t length,
                              dp_found_lock *found);

void dp_shared_file_remove(const dp_shared_file *file, const char *name);
/* Removes the file if no other process uses it. */
bool dp_shared_file_remove_if_unused(const dp_shared_file *file, const char *name);

/* Has `hook` called with each file that is removed as unused, just before it goes. */
void dp_shared_file_on_removal(void (*hook)(const dp_shared_file *file, const char *name));

/* Calls `visit` with each of devpool's names in the directory. Errors: SYSTEM. */
devpool_status dp_shared_files_list(void (*visit)(const char *name, void *arg), void *arg);

/* Removes unused files, except those of the groups in `keep`, which ends with NULL. Those must
 * include all that the process has open. */
void dp_shared_files_sweep(const char *const *keep);

/* A number that no other process is likely to draw. */
uint64_t dp_random(void);

#endif
