#include "view/blockers.h"
#include <stdlib.h>
#include <string.h>

static bool have_same(const json_t *x, const json_t *y, const char *key)
{
    return strcmp(text_at(x, key), text_at(y, key)) == 0;
}

/* The waiter gives a pid of its own namespace. An id begins with such a pid. */
static const json_t *process_known_as(const json_t *machine, const json_t *waiter, uint64_t pid)
{
    EACH_AT (process, machine, "processes")
        if (strtoull(text_at(process, "id"), NULL, 10) == pid &&
            have_same(process, waiter, "hostname"))
            return process;
    return NULL;
}

static uint64_t used_beside(const json_t *process, const json_t *waiter)
{
    uint64_t bytes = 0;
    EACH_AT (use, process, "gpus") {
        bool is_shared = false;
        EACH_AT (scope, waiter, "scopes")
            is_shared |= have_same(scope, use, "uuid");
        bytes += is_shared ? count_at(use, "used_bytes") : 0;
    }
    return bytes;
}

/* Programs swap only with their owner's, so another's are outsiders even under --swap. */
static const json_t *largest_outsider(const json_t *machine, const json_t *waiter)
{
    static const char *const lists[] = {"processes", "other_processes"};
    const json_t *largest = NULL;
    uint64_t most = 0;
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        EACH_AT (process, machine, lists[i]) {
            bool is_member = json_is_object(json_object_get(process, "swap")) &&
                             have_same(process, waiter, "owner");
            uint64_t bytes = is_member ? 0 : used_beside(process, waiter);
            if (bytes > most) {
                most = bytes;
                largest = process;
            }
        }
    }
    return largest;
}

static json_t *blocker_of(const json_t *machine, const json_t *waiter)
{
    const json_t *swap = json_object_get(waiter, "swap"), *found = NULL;
    const char *cause = text_at(swap, "waits_for");
    uint64_t pid = *cause ? count_at(swap, "blocker_pid") : 0;
    if (pid)
        found = process_known_as(machine, waiter, pid);
    else if (strcmp(cause, "outsider") == 0)
        found = largest_outsider(machine, waiter);
    if (!found && !pid)
        return json_null();
    return json_pack("{sosO?}", "pid", json_count(found ? count_at(found, "pid") : pid), "name",
                     json_object_get(found, "name"));
}

bool blockers_are_wanted(const json_t *report)
{
    EACH_AT (process, report, "processes")
        if (*text_at(json_object_get(process, "swap"), "waits_for"))
            return true;
    return false;
}

void blockers_name(json_t *report, const json_t *machine)
{
    EACH_AT (process, report, "processes")
        json_put(json_object_get(process, "swap"), "blocker", blocker_of(machine, process));
}
