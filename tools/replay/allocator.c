#include "replay/allocator.h"
#include <devpool/limit.h>

#define LINKED(name) .name = devpool_##name,

const allocator linked_allocator = {ALLOCATOR_CALLS(LINKED)};
