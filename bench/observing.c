/* What publishing, tags, traces and stacks cost a call. Usage: observing [DEVICE [ROUNDS]]
 *
 * One process for each setting runs the same calls, and they take short turns on one core. A time
 * is the mean over a whole turn, so it includes every hold-up; the table has the median turn, and
 * the median of its ratio to the first setting's turn in the same round. Where a process's memory
 * happens to lie changes its speed by several percent, so the processes are replaced every few
 * rounds, and the first setting is run twice to show what is left of that. */
#include "core/lock.h"
#include "core/shared_file.h"
#include "core/size.h"
#include <devpool/observe.h>
#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCKS 2048
#define TURN_NS 20000000
#define MAX_ROUNDS 1000
#define ROUNDS_PER_PROCESS 5
#define WARM_UP_ROUNDS 3
#define TARGET 1.05

typedef struct setting {
    const char *label, *variable, *value;
    bool tagged, read, has_target;
    int go[2], done[2];
    double ns[MAX_ROUNDS], ratio[MAX_ROUNDS];
} setting;

static char directory[] = "/dev/shm/devpool-bench-XXXXXX", trace[64];

static setting settings[] = {
    {.label = "publishing off", .variable = "DEVPOOL_PUBLISH", .value = "off"},
    {.label = "publishing off, again", .variable = "DEVPOOL_PUBLISH", .value = "off"},
    {.label = "publishing on", .has_target = true},
    {.label = "on, and read 100 times a second", .read = true, .has_target = true},
    {.label = "in a tag's scope", .tagged = true},
    {.label = "`DEVPOOL_TRACE`", .variable = "DEVPOOL_TRACE", .value = trace},
    {.label = "`DEVPOOL_STACKS=on`", .variable = "DEVPOOL_STACKS", .value = "on"},
};
static setting *const settings_end = settings + sizeof settings / sizeof *settings;

static void need(bool condition)
{
    if (!condition) {
        fprintf(stderr, "observing: failed: %s\n", devpool_last_error());
        exit(3);
    }
}

static double take_turn(devpool_pool *pool)
{
    static void *blocks[BLOCKS];
    static uint64_t state = 1;
    uint64_t began = dp_now_ns(), calls = 0;
    for (; dp_now_ns() - began < TURN_NS; calls += 2 * (uint64_t)BLOCKS) {
        for (int i = 0; i < BLOCKS; i++) {
            state = state * 6364136223846793005u + 1442695040888963407u;
            void **block = &blocks[(state >> 33) % BLOCKS];
            size_t size = (256 + (state >> 20) % 256) << (state >> 50) % 14;
            need(!devpool_pool_free(pool, *block, NULL) &&
                 !devpool_pool_alloc(pool, size, NULL, block));
        }
    }
    return (double)(dp_now_ns() - began) / (double)calls;
}

static void open_own(const char *name, void *arg)
{
    char own[32];
    dp_shared_file *file = arg;
    snprintf(own, sizeof own, "process.%d", (int)getpid());
    if (dp_shared_file_rest(name, own))
        need(!dp_shared_file_open(name, file));
}

/* Signals the process's own futex, as `devpool stats` would. */
static void *keep_reading(void *arg)
{
    dp_shared_file file = {0};
    need(!dp_shared_files_list(open_own, &file) && file.is_open);
    for (;; dp_sleep_us(10000))
        dp_futex_signal(&file);
    return arg;
}

_Noreturn static void serve(const setting *s, const char *device, int core)
{
    devpool_pool *pool;
    cpu_set_t cores;
    if (s->variable)
        setenv(s->variable, s->value, 1);
    need(!devpool_default_pool(device, &pool) && (!s->tagged || !devpool_tag_push("tag")));
    need(!s->read || dp_thread_start("reader", keep_reading, NULL));
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
    for (char more; read(s->go[0], &more, 1) == 1 && more;) {
        double ns = take_turn(pool);
        need(write(s->done[1], &ns, sizeof ns) == sizeof ns);
    }
    exit(0);
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_of(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}

static void remove_files(void)
{
    glob_t files;
    snprintf(trace, sizeof trace, "%s/*", directory);
    if (!glob(trace, 0, NULL, &files)) {
        for (size_t i = 0; i < files.gl_pathc; i++)
            unlink(files.gl_pathv[i]);
        globfree(&files);
    }
}

/* Runs the rounds from `first` up to `end` in new processes. False if one of them failed. */
static bool run_rounds(const char *device, size_t first, size_t end)
{
    int core = sched_getcpu();
    snprintf(trace, sizeof trace, "%s/trace.csv", directory);
    for (setting *s = settings; s < settings_end; s++) {
        need(!pipe(s->go) && !pipe(s->done));
        if (!fork())
            serve(s, device, core);
        close(s->done[1]);
    }
    bool alive = true;
    for (size_t round = first; alive && round < end + WARM_UP_ROUNDS; round++) {
        size_t at = dp_max(first, dp_excess(round, WARM_UP_ROUNDS));
        for (setting *s = settings; alive && s < settings_end; s++) {
            alive = write(s->go[1], "\1", 1) == 1 &&
                    read(s->done[0], &s->ns[at], sizeof(double)) == sizeof(double);
            s->ratio[at] = s->ns[at] / settings->ns[at];
        }
    }
    for (setting *s = settings; s < settings_end; s++) {
        need(write(s->go[1], "", 1) == 1 && wait(NULL) > 0);
        close(s->go[0]);
        close(s->go[1]);
        close(s->done[0]);
    }
    remove_files();
    return alive;
}

int main(int argc, char **argv)
{
    const char *device = argc > 1 ? argv[1] : "gpu:0";
    size_t rounds = dp_min(dp_max(argc > 2 ? strtoul(argv[2], NULL, 10) : 100, 1), MAX_ROUNDS);
    int missed = 0;
    bool alive = true;
    need(mkdtemp(directory) && !setenv("DEVPOOL_DIR", directory, 1));
    for (size_t first = 0; alive && first < rounds; first += ROUNDS_PER_PROCESS)
        alive = run_rounds(device, first, dp_min(rounds, first + ROUNDS_PER_PROCESS));
    rmdir(directory);
    if (!alive)
        return 3;

    printf("| On %s | ns a call | Ratio | Under %.2f |\n|---|--:|--:|---|\n", device, TARGET);
    for (setting *s = settings; s < settings_end; s++) {
        double ratio = median_of(s->ratio, rounds);
        missed |= s->has_target && ratio >= TARGET;
        printf("| %s | %.1f | %.3f | %s |\n", s->label, median_of(s->ns, rounds), ratio,
               !s->has_target   ? ""
               : ratio < TARGET ? "met"
                                : "missed");
    }
    return missed;
}
