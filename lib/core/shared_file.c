#include "core/shared_file.h"

#include "core/error.h"
#include "core/lock.h"
#include "core/options.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PREFIX "devpool."
#define LOG_PREFIX "devpool-events."
#define LOG_FORMAT "v1"
#define JOIN_ATTEMPTS 400
#define READ_ATTEMPTS 4

static const dp_shared_file_header fresh_header = {"devpool", DP_SHARED_FILE_VERSION, 0};

static void (*removal_hook)(const dp_shared_file *file, const char *name);

typedef struct path {
    char text[PATH_MAX];
} path;

static const char *directory(void)
{
    const char *given = dp_option_get(DP_OPTION_DIR)->word;
    return given ? given : "/dev/null";
}

static path path_of(const char *name)
{
    path p;
    snprintf(p.text, sizeof p.text, "%s/%s", directory(), name);
    return p;
}

uint64_t dp_random(void)
{
    uint64_t number;
    if (getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number)
        return number;
    return (dp_now_us() ^ (uintptr_t)&number) * 0x9e3779b97f4a7c15u + (uint64_t)getpid();
}

void dp_shared_file_name(char name[DP_SHARED_FILE_NAME_MAX], const char *kind, const char *rest)
{
    const dp_option *team = dp_option_get(DP_OPTION_UNIX_GROUP);
    snprintf(name, DP_SHARED_FILE_NAME_MAX, PREFIX "%c%u.%s.%s", team->word ? 'g' : 'u',
             team->word ? (unsigned)team->number : geteuid(), kind, rest);
}

/* Gives what follows the owner, or NULL if the name is not one of ours. */
static const char *parse_owner(const char *name, bool *is_team, unsigned long *id)
{
    char *end;
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0 &&
        strncmp(name, LOG_PREFIX, strlen(LOG_PREFIX)) != 0)
        return NULL;
    name = strchr(name, '.') + 1;
    if (*name != 'u' && *name != 'g')
        return NULL;
    *is_team = *name == 'g';
    *id = strtoul(name + 1, &end, 10);
    return end > name + 1 && *end == '.' ? end + 1 : NULL;
}

void dp_shared_file_name_log(char name[DP_SHARED_FILE_NAME_MAX], const char *beside)
{
    char own[DP_SHARED_FILE_NAME_MAX];
    bool is_team = false;
    unsigned long id = 0;
    dp_shared_file_name(own, "", "");
    parse_owner(beside ? beside : own, &is_team, &id);
    snprintf(name, DP_SHARED_FILE_NAME_MAX, LOG_PREFIX "%c%lu." LOG_FORMAT, is_team ? 'g' : 'u',
             id);
}

bool dp_shared_file_is_log(const char *name)
{
    char same[DP_SHARED_FILE_NAME_MAX];
    dp_shared_file_name_log(same, name);
    return !strcmp(name, same);
}

const char *dp_shared_file_rest(const char *name, const char *kind)
{
    bool is_team;
    unsigned long id;
    size_t length = strlen(kind);
    const char *rest = parse_owner(name, &is_team, &id);
    return rest && !strncmp(rest, kind, length) && rest[length] == '.' ? rest + length + 1 : NULL;
}

static const char *distrust(const char *name, const struct stat *about)
{
    bool is_team = false;
    unsigned long id = ULONG_MAX;
    parse_owner(name, &is_team, &id);
    if (S_ISLNK(about->st_mode) || (S_ISREG(about->st_mode) && about->st_nlink > 1))
        return "it is a link";
    if (!S_ISREG(about->st_mode))
        return "it is not a plain file";
    if ((is_team ? about->st_gid : about->st_uid) != id)
        return "it belongs to someone else";
    return about->st_mode & (is_team ? 0007 : 0077) ? "it is open to other users" : NULL;
}

static devpool_status refuse(const path *where, const char *why, int error)
{
    dp_set_error("%.400s is refused: %s", where->text, why ? why : strerror(error));
    errno = error;
    return DEVPOOL_ERROR_SYSTEM;
}

devpool_status dp_shared_file_open(const char *name, dp_shared_file *file)
{
    path where = path_of(name);
    struct stat about;
    /* The first look keeps devices and links to our own files from being opened at all. */
    if (lstat(where.text, &about))
        return refuse(&where, NULL, errno);
    const char *why = distrust(name, &about);
    if (why)
        return refuse(&where, why, EPERM);
    int fd = open(where.text, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return refuse(&where, NULL, errno);
    if (fd <= STDERR_FILENO) { /* the program has closed it, but may still print */
        int low = fd;
        fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(low);
    }
    if (fstat(fd, &about) || (why = distrust(name, &about))) {
        close(fd);
        return refuse(&where, why, EPERM);
    }
    char *page = mmap(NULL, sizeof fresh_header, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    *file = (dp_shared_file){
        .is_open = true,
        .fd = fd,
        .futex =
            page == MAP_FAILED ? NULL : (uint32_t *)(page + offsetof(dp_shared_file_header, futex)),
        .device = about.st_dev,
        .inode = about.st_ino,
        .owner = about.st_uid};
    return DEVPOOL_OK;
}

/* The file gets its name only when it is whole, whenever its maker is killed. */
static devpool_status create(const char *name)
{
    char unique[24], draft_name[DP_SHARED_FILE_NAME_MAX];
    snprintf(unique, sizeof unique, "%016" PRIx64, dp_random());
    dp_shared_file_name(draft_name, "draft", unique);
    path draft = path_of(draft_name), where = path_of(name);
    const char *team = dp_option_get(DP_OPTION_UNIX_GROUP)->word;
    bool is_team = false;
    unsigned long id = 0;
    parse_owner(name, &is_team, &id);

    dp_shared_file file = {.fd = open(draft.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
    if (file.fd < 0)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "no file can be made in %.400s (DEVPOOL_DIR): %m",
                       directory());
    devpool_status status = DEVPOOL_OK;
    if (is_team && fchown(file.fd, (uid_t)-1, (gid_t)id))
        status = dp_fail(DEVPOOL_ERROR_SYSTEM, "files cannot be given to the Unix group %s: %m",
                         team ? team : name);
    else if (!is_team && id != geteuid() && fchown(file.fd, (uid_t)id, (gid_t)-1))
        status = dp_fail(DEVPOOL_ERROR_SYSTEM, "%s cannot be given to its user: %m", name);
    else if (fchmod(file.fd, is_team ? 0660 : 0600) || !dp_shared_file_write_header(&file))
        status = dp_fail(DEVPOOL_ERROR_SYSTEM, "nothing can be written in %.400s (DEVPOOL_DIR): %m",
                         directory());
    close(file.fd);
    /* If another maker or a sweeper came first, the caller finds out by opening the file. */
    if (status == DEVPOOL_OK &&
        renameat2(AT_FDCWD, draft.text, AT_FDCWD, where.text, RENAME_NOREPLACE) &&
        errno != EEXIST && link(draft.text, where.text))
        errno = 0;
    unlink(draft.text);
    return status;
}

static bool is_at(const dp_shared_file *file, const char *name)
{
    struct stat about;
    return !lstat(path_of(name).text, &about) && about.st_dev == file->device &&
           about.st_ino == file->inode;
}

devpool_status dp_shared_file_join(const char *name,
                                   devpool_status (*take_seat)(const dp_shared_file *file,
                                                               void *arg),
                                   void *arg, dp_shared_file *file)
{
    for (int attempt = 1; attempt <= JOIN_ATTEMPTS; attempt++) {
        dp_shared_file opened;
        dp_found_lock lock;
        devpool_status status = dp_shared_file_open(name, &opened);
        if (status != DEVPOOL_OK) {
            DP_TRY(errno == ENOENT ? create(name) : status);
            continue;
        }
        if (dp_shared_file_find_lock(&opened, 0, 1, &lock) && !lock.length) {
            /* A sweeper is about to remove it. If that has been stopped, its work is done for it.
             */
            if (attempt == JOIN_ATTEMPTS / 2)
                dp_shared_file_remove(&opened, name);
            status = DEVPOOL_ERROR_BUSY;
        } else if ((status = take_seat(&opened, arg)) == DEVPOOL_OK && is_at(&opened, name)) {
            *file = opened;
            return DEVPOOL_OK;
        }
        dp_shared_file_close(&opened);
        if (status != DEVPOOL_OK && status != DEVPOOL_ERROR_BUSY)
            return status;
        dp_sleep_us(1000);
    }
    return dp_fail(DEVPOOL_ERROR_SYSTEM,
                   "no place can be taken in %.400s: it is full, or its file system has no locks",
                   path_of(name).text);
}

dp_shared_file_state dp_shared_file_check(const dp_shared_file *file)
{
    struct stat about;
    if (!file->is_open || fstat(file->fd, &about) || about.st_dev != file->device ||
        about.st_ino != file->inode)
        return DP_SHARED_FILE_LOST;
    return about.st_nlink ? DP_SHARED_FILE_GOOD : DP_SHARED_FILE_REMOVED;
}

void dp_shared_file_close(dp_shared_file *file)
{
    if (dp_shared_file_check(file) != DP_SHARED_FILE_LOST)
        close(file->fd);
    if (file->futex)
        munmap((char *)file->futex - offsetof(dp_shared_file_header, futex), sizeof fresh_header);
    *file = (dp_shared_file){.fd = -1};
}

uint32_t dp_shared_file_version(const dp_shared_file *file)
{
    dp_shared_file_header header;
    bool good = pread(file->fd, &header, sizeof header, 0) == sizeof header &&
                !memcmp(header.magic, fresh_header.magic, sizeof header.magic);
    return good ? header.version : 0;
}

bool dp_shared_file_write_header(const dp_shared_file *file)
{
    dp_shared_file_header header = fresh_header;
    header.futex = dp_futex_read(file);
    return pwrite(file->fd, &header, sizeof header, 0) == sizeof header;
}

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

static int control(const dp_shared_file *file, int command, struct flock *lock)
{
    lock->l_whence = SEEK_SET;
    return fcntl(file->fd, command, lock);
}

bool dp_shared_file_lock_as(const dp_shared_file *file, dp_lock_owner owner, off_t start,
                            off_t length)
{
    return !control(file, owner == DP_LOCK_OF_PROCESS ? F_SETLK : F_OFD_SETLK,
                    &(struct flock){.l_type = F_WRLCK, .l_start = start, .l_len = length});
}

void dp_shared_file_unlock_as(const dp_shared_file *file, dp_lock_owner owner, off_t start,
                              off_t length)
{
    control(file, owner == DP_LOCK_OF_PROCESS ? F_SETLK : F_OFD_SETLK,
            &(struct flock){.l_type = F_UNLCK, .l_start = start, .l_len = length});
}

bool dp_shared_file_find_lock(const dp_shared_file *file, off_t start, off_t length,
                              dp_found_lock *found)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    if (control(file, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK)
        return false;
    *found = (dp_found_lock){lock.l_start, lock.l_len, lock.l_pid > 0 ? lock.l_pid : 0};
    return true;
}

void dp_shared_file_remove(const dp_shared_file *file, const char *name)
{
    if (is_at(file, name))
        unlink(path_of(name).text);
}

bool dp_shared_file_remove_if_unused(const dp_shared_file *file, const char *name)
{
    dp_shared_file_unlock_as(file, DP_LOCK_OF_PROCESS, 0, 0); /* or they would be in the way */
    if (!dp_shared_file_lock_as(file, DP_LOCK_OF_OPENING, 0, 0))
        return false;
    if (removal_hook && is_at(file, name))
        removal_hook(file, name);
    dp_shared_file_remove(file, name);
    return true;
}

void dp_shared_file_on_removal(void (*hook)(const dp_shared_file *file, const char *name))
{
    removal_hook = hook;
}

devpool_status dp_shared_files_list(void (*visit)(const char *name, void *arg), void *arg)
{
    bool is_team;
    unsigned long id;
    DIR *listing = opendir(directory());
    if (!listing)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "%.400s (DEVPOOL_DIR) cannot be read: %m",
                       directory());
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (parse_owner(entry->d_name, &is_team, &id))
            visit(entry->d_name, arg);
    closedir(listing);
    return DEVPOOL_OK;
}

static bool is_kept(const char *name, const char *const *groups)
{
    for (size_t length = strlen(name); *groups; groups++)
        if (length >= strlen(*groups) && !strcmp(name + length - strlen(*groups), *groups) &&
            name[dp_excess(length, strlen(*groups) + 1)] == '.')
            return true;
    return false;
}

static void sweep(const char *name, void *keep)
{
    dp_shared_file file;
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0 || is_kept(name, keep) ||
        dp_shared_file_open(name, &file) != DEVPOOL_OK)
        return;
    dp_shared_file_remove_if_unused(&file, name);
    dp_shared_file_close(&file);
}

void dp_shared_files_sweep(const char *const *keep)
{
    dp_shared_files_list(sweep, (void *)keep);
}
