/* devpool: a pooled device memory allocator. */
#ifndef DEVPOOL_DEVPOOL_H
#define DEVPOOL_DEVPOOL_H

#include <devpool/buffer.h>
#include <devpool/context.h>
#include <devpool/debug.h>
#include <devpool/dlpack.h>
#include <devpool/limit.h>
#include <devpool/malloc.h>
#include <devpool/observe.h>
#include <devpool/plan.h>
#include <devpool/pool.h>
#include <devpool/queue.h>
#include <devpool/runner.h>
#include <devpool/share.h>
#include <devpool/sleep.h>
#include <devpool/status.h>
#include <devpool/workspace.h>

#endif
