/* How much memory the host, and the process's cgroup, has. */
#include "core/error.h"
#include "ctx/device/device.h"
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct cgroup_files {
    const char *mount, *limit, *usage, *cache_key;
} cgroup_files;

static const cgroup_files version2 = {"/sys/fs/cgroup", "memory.max", "memory.current",
                                      "inactive_file "};
static const cgroup_files version1 = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                      "memory.usage_in_bytes", "total_inactive_file "};

static FILE *open_in(const char *directory, const char *name)
{
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", directory, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* The number after `key` at the start of a line. False if there is none, as for "max". */
static bool read_number(const char *directory, const char *name, const char *key, size_t *value)
{
    FILE *file = open_in(directory, name);
    if (!file)
        return false;
    char line[256];
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *end;
        size_t number = strtoull(line + strlen(key), &end, 10);
        found = end != line + strlen(key);
        if (found)
            *value = number;
    }
    fclose(file);
    return found;
}

/* Any ancestor may hold the limit. In a container the mount's root is the process's own group, and
 * the deeper paths do not exist. */
static void apply_cgroup(const char *root, const cgroup_files *files, const char *group,
                         size_t *free_bytes, size_t *total_bytes)
{
    char directory[PATH_MAX];
    size_t top = strlen(root) + strlen(files->mount);
    if (snprintf(directory, sizeof directory, "%s%s%s", root, files->mount, group) >= PATH_MAX)
        return;
    for (;;) {
        size_t limit, usage = 0, cache = 0;
        if (read_number(directory, files->limit, "", &limit)) {
            read_number(directory, files->usage, "", &usage);
            read_number(directory, "memory.stat", files->cache_key, &cache);
            *total_bytes = dp_min(*total_bytes, limit);
            *free_bytes = dp_min(*free_bytes, dp_excess(limit, dp_excess(usage, cache)));
        }
        char *slash = strrchr(directory + top, '/');
        if (!slash)
            return;
        *slash = '\0';
    }
}

static void apply_cgroups(const char *root, size_t *free_bytes, size_t *total_bytes)
{
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* id:controllers:path */
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group)
            continue;
        *group++ = '\0';
        if (!*controllers || strstr(controllers, "memory"))
            apply_cgroup(root, *controllers ? &version1 : &version2, group, free_bytes,
                         total_bytes);
    }
    fclose(file);
}

devpool_status dp_host_memory_under(const char *root, size_t *free_bytes, size_t *total_bytes)
{
    size_t total, available;
    if (!read_number(root, "proc/meminfo", "MemTotal:", &total) ||
        (!read_number(root, "proc/meminfo", "MemAvailable:", &available) &&
         !read_number(root, "proc/meminfo", "MemFree:", &available)))
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "%s/proc/meminfo cannot be read", root);
    *total_bytes = total * DP_KIB;
    *free_bytes = available * DP_KIB;
    apply_cgroups(root, free_bytes, total_bytes);
    return DEVPOOL_OK;
}

devpool_status dp_host_memory(size_t *free_bytes, size_t *total_bytes)
{
    return dp_host_memory_under("", free_bytes, total_bytes);
}

devpool_status dp_host_check_room(size_t bytes)
{
    size_t free_bytes, total_bytes;
    if (bytes <= DP_HUGE_PAGE || dp_host_memory(&free_bytes, &total_bytes) != DEVPOOL_OK ||
        bytes <= dp_excess(free_bytes, dp_min(total_bytes / 64, 256 * DP_MIB)))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "the host has %s free",
                   dp_size_format(free_bytes).text);
}
