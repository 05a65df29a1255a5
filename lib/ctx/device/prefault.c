/* Clearing new pages is most of what pinning them costs, and other cores can share that work. */
#include "core/lock.h"
#include "core/size.h"
#include "ctx/device/device.h"
#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* More cost more to start than they save, except for the largest areas. */
#define MOST_THREADS 4

/* A thread may start long after the work is done. It then finds no piece left, and only lets go. */
typedef struct job {
    char *area;
    size_t pieces;
    unsigned node;
    atomic_size_t begun, ended;
    atomic_uint owners;
    sem_t done;
} job;

static unsigned this_node(void)
{
    unsigned node = 0;
    syscall(SYS_getcpu, NULL, &node, NULL);
    return node;
}

static void take_piece(job *j)
{
    size_t piece = j->begun++;
    if (piece >= j->pieces)
        return;
    char *start = j->area + piece * DP_HUGE_PAGE;
    /* Most systems give shared memory no huge pages at a fault. Since Linux 6.1 they do on request,
     * for a stretch that has a page already. */
    if (!madvise(start, 1, DP_POPULATE_WRITE))
        madvise(start, DP_HUGE_PAGE, DP_COLLAPSE);
    /* What this fails to bring in, pinning does. */
    madvise(start, DP_HUGE_PAGE, DP_POPULATE_WRITE);
    if (++j->ended == j->pieces)
        sem_post(&j->done);
}

static void let_go(job *j)
{
    if (--j->owners)
        return;
    sem_destroy(&j->done);
    free(j);
}

/* A page comes from the node of the core that clears it, and is to be near the caller. */
static void *help(void *arg)
{
    job *j = arg;
    while (j->begun < j->pieces && this_node() == j->node)
        take_piece(j);
    let_go(j);
    return NULL;
}

void dp_prefault(void *area, size_t size)
{
    cpu_set_t cores;
    size_t pieces = size / DP_HUGE_PAGE;
    if (!pieces || sched_getaffinity(0, sizeof cores, &cores))
        return;
    job *j = malloc(sizeof *j);
    if (!j)
        return;
    *j = (job){.area = area, .pieces = pieces, .node = this_node(), .owners = 1};
    sem_init(&j->done, 0, 0);
    for (size_t n = dp_min(dp_min(pieces, (size_t)CPU_COUNT(&cores)), MOST_THREADS); --n;) {
        j->owners++;
        if (!dp_thread_start("devpool-clear", help, j))
            j->owners--;
    }
    while (j->begun < pieces)
        take_piece(j);
    while (sem_wait(&j->done) && errno == EINTR)
        continue;
    let_go(j);
}
