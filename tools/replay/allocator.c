#include "replay/allocator.h"
#include "core/error.h"
#include <devpool/limit.h>

#define LINKED(name) .name = devpool_##name,

const allocator linked_allocator = {ALLOCATOR_CALLS(LINKED)};

devpool_status allocator_relay(const allocator *calls, devpool_status status)
{
    return status == DEVPOOL_OK ? status : dp_fail(status, "%s", calls->last_error());
}
