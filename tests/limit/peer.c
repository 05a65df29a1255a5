#include "peer.h"

#include "core/lock.h"
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct order {
    verb what;
    size_t size;
} order;

static char directory[] = "/tmp/devpool-test-XXXXXX";

__attribute__((destructor(101))) static void remove_directory(void)
{
    DIR *listing = opendir(directory);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
    rmdir(directory);
}

const char *new_group(void)
{
    EXPECT(mkdtemp(directory));
    setenv("DEVPOOL_DIR", directory, 1);
    setenv("DEVPOOL_GROUP", "Team-1", 1);
    return directory;
}

pid_t fork_helper(void)
{
    pid_t pid = fork();
    EXPECT(pid >= 0);
    if (!pid) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        signal(SIGTERM, SIG_DFL);
    }
    return pid;
}

static void *blocks[16];
static size_t block_count;

static devpool_status take(devpool_pool *pool, size_t size)
{
    devpool_status status = devpool_pool_alloc(pool, size, NULL, &blocks[block_count]);
    if (status == DEVPOOL_OK && on_gpu)
        OK(work->fill(NULL, blocks[block_count], size, size));
    block_count += status == DEVPOOL_OK;
    return status;
}

static devpool_status drop(devpool_pool *pool, bool raw)
{
    devpool_stream stream = raw ? new_stream() : NULL;
    for (int i = 0; raw && i < 200; i++)
        OK(devpool_pool_free(pool, alloc(pool, 256, stream), stream));
    if (raw)
        wait_for(stream, NULL);
    while (block_count)
        OK(devpool_pool_free(pool, blocks[--block_count], stream));
    return DEVPOOL_OK;
}

static devpool_status obey(order o)
{
    devpool_pool *pool;
    void *block;
    if (o.what == FORK) {
        if (!fork()) {
            dp_sleep_us(3000000);
            _exit(0);
        }
        return DEVPOOL_OK;
    }
    devpool_status status = devpool_default_pool(o.what == TAKE_HOST ? "cpu" : gpu, &pool);
    if (status != DEVPOOL_OK)
        return status;
    if (o.what == TAKE_HOST)
        return devpool_pool_alloc(pool, o.size, NO_STREAM, &block);
    OK(work->select(0));
    if (o.what == TRIM)
        return devpool_pool_trim(pool, 0);
    return o.what == TAKE ? take(pool, o.size) : drop(pool, o.what == DROP_RAW);
}

_Noreturn static void serve(int orders, int answers)
{
    for (order o; read(orders, &o, sizeof o) == sizeof o;) {
        devpool_status status = obey(o);
        EXPECT(write(answers, &status, sizeof status) == sizeof status);
    }
    _exit(0);
}

static peer start(const char *setting, bool in_namespace)
{
    int down[2], up[2];
    EXPECT(!pipe(down) && !pipe(up));
    pid_t pid = fork_helper();
    if (pid) {
        close(down[0]);
        close(up[1]);
        char ready;
        return (peer){read(up[0], &ready, 1) == 1 ? pid : 0, down[1], up[0]};
    }
    if (setting && strchr(setting, '='))
        putenv((char *)setting);
    else if (setting)
        unsetenv(setting);
    if (in_namespace && unshare(CLONE_NEWPID))
        _exit(0);
    if (in_namespace && fork_helper())
        _exit(wait(NULL) < 0);
    EXPECT(write(up[1], "", 1) == 1);
    serve(down[0], up[1]);
}

peer start_peer(const char *setting)
{
    return start(setting, false);
}

peer start_peer_in_namespace(void)
{
    return start(NULL, true);
}

void tell(const peer *p, verb what, size_t size)
{
    order o;
    memset(&o, 0, sizeof o);
    o.what = what;
    o.size = size;
    EXPECT(write(p->orders, &o, sizeof o) == sizeof o);
}

devpool_status hear(const peer *p)
{
    devpool_status status;
    EXPECT(read(p->answers, &status, sizeof status) == sizeof status);
    return status;
}

devpool_status ask(const peer *p, verb what, size_t size)
{
    tell(p, what, size);
    return hear(p);
}

void kill_peer(const peer *p)
{
    EXPECT(!kill(p->pid, SIGKILL) && waitpid(p->pid, NULL, 0) == p->pid);
}
