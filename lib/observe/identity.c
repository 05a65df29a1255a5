#include "observe/identity.h"

#include "limit/groups.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static dp_identity own;

uint64_t dp_wall_clock_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

static void note_start(void)
{
    own.started_ms = dp_wall_clock_ms();
}

/* The job is read now, since another thread may be changing the environment later. */
__attribute__((constructor)) static void note_job(void)
{
    const char *job = getenv("SLURM_JOB_ID");
    snprintf(own.slurm_job, sizeof own.slurm_job, "%s", job ? job : "");
    note_start();
    pthread_atfork(NULL, NULL, note_start);
}

static void read_rest(void)
{
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, own.command, sizeof own.command - 1);
    if (fd >= 0)
        close(fd);
    while (length > 0 && !own.command[length - 1])
        length--;
    for (ssize_t i = 0; i < length; i++)
        own.command[i] = (char)(own.command[i] ? own.command[i] : ' ');
    if (length <= 0)
        snprintf(own.command, sizeof own.command, "%s", program_invocation_name);
    snprintf(own.group, sizeof own.group, "%s", dp_main_group() ? dp_main_group() : "");
    gethostname(own.hostname, sizeof own.hostname - 1);
}

dp_identity dp_own_identity(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_rest);
    dp_identity now = own;
    now.pid = (uint32_t)getpid();
    now.uid = geteuid();
    return now;
}
