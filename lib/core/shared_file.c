/* The life of a shared file: its name, who may open it, and the locks that keep it from removal. */
#include "core/shared_file.h"

#include "core/error.h"
#include "core/lock.h"
#include "core/options.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define PREFIX "devpool."
#define LOG_PREFIX "devpool-events."
#define LOG_FORMAT "v1"
#define JOIN_ATTEMPTS 400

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

/* The user or the Unix group in a file's name. */
typedef struct owner {
    bool is_team;
    unsigned long id;
    const char *rest; /* what follows in the name, or NULL if that is not one of ours */
} owner;

static owner owner_of(const char *name)
{
    char *end;
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0 &&
        strncmp(name, LOG_PREFIX, strlen(LOG_PREFIX)) != 0)
        return (owner){.id = ULONG_MAX};
    name = strchr(name, '.') + 1;
    if (*name != 'u' && *name != 'g')
        return (owner){.id = ULONG_MAX};
    unsigned long id = strtoul(name + 1, &end, 10);
    return (owner){*name == 'g', id, end > name + 1 && *end == '.' ? end + 1 : NULL};
}

void dp_shared_file_name_log(char name[DP_SHARED_FILE_NAME_MAX], const char *beside)
{
    char own[DP_SHARED_FILE_NAME_MAX];
    dp_shared_file_name(own, "", "");
    owner who = owner_of(beside ? beside : own);
    snprintf(name, DP_SHARED_FILE_NAME_MAX, LOG_PREFIX "%c%lu." LOG_FORMAT, who.is_team ? 'g' : 'u',
             who.id);
}

bool dp_shared_file_is_log(const char *name)
{
    char same[DP_SHARED_FILE_NAME_MAX];
    dp_shared_file_name_log(same, name);
    return !strcmp(name, same);
}

const char *dp_shared_file_rest(const char *name, const char *kind)
{
    size_t length = strlen(kind);
    const char *rest = owner_of(name).rest;
    return rest && !strncmp(rest, kind, length) && rest[length] == '.' ? rest + length + 1 : NULL;
}

static const char *distrust(const char *name, const struct stat *about)
{
    owner who = owner_of(name);
    if (S_ISLNK(about->st_mode) || (S_ISREG(about->st_mode) && about->st_nlink > 1))
        return "it is a link";
    if (!S_ISREG(about->st_mode))
        return "it is not a plain file";
    if ((who.is_team ? about->st_gid : about->st_uid) != who.id)
        return "it belongs to someone else";
    return about->st_mode & (who.is_team ? 0007 : 0077) ? "it is open to other users" : NULL;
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
    owner who = owner_of(name);

    dp_shared_file file = {.fd = open(draft.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
    if (file.fd < 0)
        return dp_fail(DEVPOOL_ERROR_SYSTEM,
                       "devpool cannot create a file in %.400s (DEVPOOL_DIR): %m", directory());
    devpool_status status = DEVPOOL_OK;
    if (who.is_team && fchown(file.fd, (uid_t)-1, (gid_t)who.id))
        status = dp_fail(
            DEVPOOL_ERROR_SYSTEM,
            "devpool cannot change a file's group to the Unix group %s (DEVPOOL_UNIX_GROUP): %m",
            team ? team : name);
    else if (!who.is_team && who.id != geteuid() && fchown(file.fd, (uid_t)who.id, (gid_t)-1))
        status = dp_fail(DEVPOOL_ERROR_SYSTEM,
                         "devpool cannot change the owner of %s to the user in its name: %m", name);
    else if (fchmod(file.fd, who.is_team ? 0660 : 0600) || !dp_shared_file_write_header(&file))
        status = dp_fail(DEVPOOL_ERROR_SYSTEM,
                         "devpool cannot write to a file in %.400s (DEVPOOL_DIR): %m", directory());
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
                   "devpool cannot take a lock in %.400s: too many processes use the file, or its "
                   "file system does not support locks",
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
    DIR *listing = opendir(directory());
    if (!listing)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "%.400s (DEVPOOL_DIR) cannot be read: %m",
                       directory());
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (owner_of(entry->d_name).rest)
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
