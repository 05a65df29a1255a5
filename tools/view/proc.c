#include "view/proc.h"
#include "core/size.h"
#include <inttypes.h>
#include <limits.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CONTAINER_ID_LENGTH 64
/* In /proc/PID/stat, counting from the state. */
#define START_TIME_FIELD 19
/* Pids that are reused during a walk could close a loop. */
#define MOST_GENERATIONS 1024

typedef struct proc_file {
    char text[4097];
    size_t size;
} proc_file;

static bool read_file(const char *proc, uint64_t pid, const char *name, proc_file *out)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%" PRIu64 "/%s", proc, pid, name);
    FILE *file = fopen(path, "re");
    out->size = file ? fread(out->text, 1, sizeof out->text - 1, file) : 0;
    out->text[out->size] = '\0';
    if (file)
        fclose(file);
    return out->size;
}

static void put_if_unknown(json_t *process, const char *key, json_t *value)
{
    const json_t *known = json_object_get(process, key);
    if (!known || json_is_null(known))
        json_object_set(process, key, value);
    json_decref(value);
}

static uint64_t milliseconds_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

static void take_command(json_t *process, proc_file *file)
{
    while (file->size && !file->text[file->size - 1])
        file->size--;
    for (size_t i = 0; i < file->size; i++)
        if (!file->text[i])
            file->text[i] = ' ';
    json_put(process, "command", json_text(file->text));
}

/* "4071 (NAME) S 1 ...", where the name may hold blanks and brackets too. */
static void take_stat(json_t *process, proc_file *file)
{
    char *name = strchr(file->text, '('), *rest = strrchr(file->text, ')'), *field = NULL;
    if (!name || !rest || rest[1] != ' ')
        return;
    *rest = '\0';
    rest += 2;
    put_if_unknown(process, "name", json_text(name + 1));
    json_put(process, "stopped", json_boolean(*rest == 'T' || *rest == 't'));
    for (int i = 0; i <= START_TIME_FIELD; i++)
        field = strsep(&rest, " ");
    if (!field)
        return;
    uint64_t began = strtoull(field, NULL, 10) * 1000 / (uint64_t)sysconf(_SC_CLK_TCK);
    json_put(process, "running_ms", json_count(dp_excess(milliseconds_on(CLOCK_BOOTTIME), began)));
}

static void take_user(json_t *process, const proc_file *status)
{
    static const char label[] = "\nUid:";
    const char *line = strstr(status->text, label);
    if (!line)
        return;
    uid_t uid = (uid_t)strtoul(line + strlen(label), NULL, 10);
    const struct passwd *user = getpwuid(uid);
    json_put(process, "uid", json_count(uid));
    json_put(process, "user", user ? json_text(user->pw_name) : json_sprintf("%u", uid));
}

/* Slurm names a control group "job_77". Docker, Podman, containerd and CRI-O put the container's id
 * into the name, and the innermost comes last. */
static void take_cgroups(json_t *process, const proc_file *file)
{
    static const char label[] = "/job_";
    const char *slurm = strstr(file->text, "slurm"), *job = slurm ? strstr(slurm, label) : NULL;
    size_t digits = job ? strspn(job + strlen(label), "0123456789") : 0;
    if (digits)
        put_if_unknown(process, "slurm_job", json_stringn(job + strlen(label), digits));
    for (const char *at = file->text; *at; at += dp_max(digits, 1))
        if ((digits = strspn(at, "0123456789abcdef")) == CONTAINER_ID_LENGTH)
            json_put(process, "container", json_stringn(at, digits));
}

void proc_describe(const char *proc, json_t *process)
{
    static const char *const keys[] = {"uid",        "user",    "name",      "command",
                                       "running_ms", "stopped", "container", "slurm_job"};
    proc_file file;
    uint64_t pid = count_at(process, "pid");
    if (count_at(process, "started_ms"))
        json_put(process, "running_ms",
                 json_count(
                     dp_excess(milliseconds_on(CLOCK_REALTIME), count_at(process, "started_ms"))));
    /* Another namespace's pid would name some other process here. */
    if (!json_is_true(json_object_get(process, "other_pid_namespace"))) {
        if (read_file(proc, pid, "cmdline", &file))
            take_command(process, &file);
        if (read_file(proc, pid, "stat", &file))
            take_stat(process, &file);
        if (!json_object_get(process, "uid") && read_file(proc, pid, "status", &file))
            take_user(process, &file);
        if (read_file(proc, pid, "cgroup", &file))
            take_cgroups(process, &file);
    }
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        put_if_unknown(process, keys[i], json_null());
}

static uint64_t parent_of(const char *proc, uint64_t pid)
{
    proc_file file;
    const char *rest = read_file(proc, pid, "stat", &file) ? strrchr(file.text, ')') : NULL;
    return rest && strlen(rest) > strlen(") S ") ? strtoull(rest + strlen(") S "), NULL, 10) : 0;
}

bool proc_descends_from(const char *proc, const json_t *process, uint64_t ancestor)
{
    uint64_t pid = count_at(process, "pid");
    if (json_is_true(json_object_get(process, "other_pid_namespace")))
        return false;
    for (int i = 0; i < MOST_GENERATIONS && (pid = parent_of(proc, pid)); i++)
        if (pid == ancestor)
            return true;
    return false;
}
