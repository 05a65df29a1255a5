/* devpool: a pooled device memory allocator. */
#ifndef DEVPOOL_DEVPOOL_H
#define DEVPOOL_DEVPOOL_H

#include <devpool/context.h>
#include <devpool/limit.h>
#include <devpool/malloc.h>
#include <devpool/pool.h>
#include <devpool/share.h>
#include <devpool/status.h>

#endif
