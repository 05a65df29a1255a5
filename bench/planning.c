/* The planner against its targets, in processor time on one core.
 *
 * Usage: planning [--minimalloc PROGRAM] [FILE]...
 *
 * A file named like "A.1048576.csv" is searched within that capacity, as it is, mirrored in time
 * and shuffled, beside MiniMalloc if its program is given. Any other file, such as a trace, gets
 * the heuristic. So do made-up problems of 100,000 buffers. Exits with 1 if a target is missed. */
#include "cli/command.h"
#include "core/size.h"
#include "plan/file.h"
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MANY 100000
#define SEARCH_LIMIT_MS 60000

static bool missed;

static const char *judge(bool met)
{
    missed |= !met;
    return met ? "met" : "MISSED";
}

static void require(devpool_status status)
{
    if (status != DEVPOOL_OK)
        exit(command_failed(status));
}

static int64_t below(int64_t bound)
{
    return lrand48() % bound;
}

/* Solves, checks, and gives the seconds that solving took. */
static double solve(const devpool_plan_buffer *buffers, size_t count, size_t *offsets,
                    size_t capacity, devpool_plan_result *result)
{
    devpool_plan_options options = {sizeof options, capacity, capacity ? SEARCH_LIMIT_MS : 0};
    *result = (devpool_plan_result){.struct_size = sizeof *result};
    clock_t start = clock();
    require(devpool_plan_solve(buffers, count, &options, offsets, result));
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    require(devpool_plan_check(buffers, count, offsets, result->height, NULL));
    return seconds;
}

static double excess(size_t height, size_t bound)
{
    return bound ? 100 * ((double)height / (double)bound - 1) : 0;
}

static const char *name_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static size_t capacity_of(const char *path)
{
    const char *dot = strchr(name_of(path), '.');
    return dot ? strtoull(dot + 1, NULL, 10) : 0;
}

static double time_minimalloc(const char *program, const char *path, size_t capacity)
{
    char input[4096], limit[48];
    snprintf(input, sizeof input, "--input=%s", path);
    snprintf(limit, sizeof limit, "--capacity=%zu", capacity);
    const char *argv[] = {program, input, limit, "--output=/dev/null", NULL};
    posix_spawn_file_actions_t quiet;
    posix_spawn_file_actions_init(&quiet);
    posix_spawn_file_actions_addopen(&quiet, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child;
    int status;
    struct rusage usage;
    if (posix_spawnp(&child, program, &quiet, NULL, (char *const *)argv, environ) ||
        wait4(child, &status, 0, &usage) < 0 || status) {
        fprintf(stderr, "%s did not solve %s\n", program, path);
        exit(EXIT_FAULT);
    }
    posix_spawn_file_actions_destroy(&quiet);
    return (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

static void mirror(plan_file *file)
{
    for (devpool_plan_buffer *b = file->buffers; b < file->buffers + file->count; b++)
        *b = (devpool_plan_buffer){-b->upper, -b->lower, b->size, b->alignment};
}

static void shuffle(plan_file *file)
{
    for (size_t left = file->count; left > 1; left--) {
        devpool_plan_buffer *picked = &file->buffers[below((int64_t)left)], kept = *picked;
        *picked = file->buffers[left - 1];
        file->buffers[left - 1] = kept;
    }
}

static void search_files(char **paths, const char *peer)
{
    double ours = 0, theirs = 0;
    size_t problems = 0, unsolved = 0;
    for (; *paths; paths++) {
        size_t capacity = capacity_of(*paths);
        if (!capacity)
            continue;
        if (!problems++)
            puts("| Problem | Buffers | Heuristic over capacity | Solved, s | Mirrored, s | "
                 "Shuffled, s | MiniMalloc, s |\n|---|--:|--:|--:|--:|--:|--:|");
        plan_file file;
        devpool_plan_result results[3];
        double seconds[3];
        require(plan_file_read(*paths, &(plan_reading){0}, &file));
        for (int form = 0; form < 3; form++) {
            if (form)
                mirror(&file);
            if (form == 2)
                shuffle(&file);
            seconds[form] = solve(file.buffers, file.count, file.offsets, capacity, &results[form]);
            unsolved += results[form].height > capacity;
        }
        double peer_seconds = peer ? time_minimalloc(peer, *paths, capacity) : 0;
        printf("| %s | %zu | %.1f%% | %.4f | %.4f | %.4f | ", name_of(*paths), file.count,
               excess(results[0].heuristic_height, capacity), seconds[0], seconds[1], seconds[2]);
        printf(peer ? "%.2f |\n" : "- |\n", peer_seconds);
        ours += seconds[0];
        theirs += peer_seconds;
        plan_file_destroy(&file);
    }
    if (!problems)
        return;
    printf("\nAll within their capacity, in %.3f s: %s\n", ours, judge(!unsolved));
    if (peer)
        printf("At most half of MiniMalloc's %.1f s: %s\n", theirs, judge(ours <= theirs / 2));
    puts("");
}

static double heuristic_row(const char *name, const devpool_plan_buffer *buffers, size_t count,
                            size_t *offsets, double *over)
{
    devpool_plan_result result;
    double seconds = solve(buffers, count, offsets, 0, &result);
    *over = excess(result.height, result.lower_bound);
    printf("| %s | %zu | %.6f%% | %.3f |\n", name, count, *over, seconds);
    return seconds;
}

static const char *const shapes[] = {
    "short lives",       "medium lives",     "long lives",      "lives of every length",
    "all alive at once", "nested lives",     "staggered lives", "forward and backward",
    "one size",          "mixed alignments", "300 moments",     "many small problems"};

static devpool_plan_buffer make_buffer(size_t shape, int64_t i)
{
    size_t size = (size_t)16 << below(20);
    size += (size_t)below((int64_t)size);
    int64_t at = below(MANY), soon = at % 300, apart = i / 12 * 20 + at % 10;
    const devpool_plan_buffer kinds[sizeof shapes / sizeof *shapes] = {
        {at, at + 1 + below(50), size, 0},
        {at, at + 1 + below(2000), size, 0},
        {at, at + 1 + below(MANY), size, 0},
        {at, at + 1 + below((int64_t)1 << below(18)), size, 0},
        {0, 1, size, 256},
        {i, 2 * MANY - i, size, 0},
        {i, i + MANY / 2, size, 0},
        {i % 2 ? i : 2 * at, i % 2 ? 2 * MANY - i : 2 * at + 1 + below(9), size, 256},
        {at, at + 1 + below(MANY / 4), 64, 0},
        {at, at + 1 + below(MANY / 10), size, (size_t)1 << below(12)},
        {soon, soon + 1 + below(300), size, 0},
        {apart, apart + 1 + below(9), size, 0},
    };
    return kinds[shape];
}

static void plan_quickly(char **paths)
{
    static devpool_plan_buffer buffers[MANY];
    static size_t offsets[MANY];
    double over, worst = -1, slowest = 0;
    puts("| Problem | Buffers | Heuristic over the lower bound | Seconds |\n|---|--:|--:|--:|");
    for (; *paths; paths++) {
        plan_file file;
        if (capacity_of(*paths))
            continue;
        require(plan_file_read(*paths, &(plan_reading){0}, &file));
        heuristic_row(name_of(*paths), file.buffers, file.count, file.offsets, &over);
        worst = over > worst ? over : worst;
        plan_file_destroy(&file);
    }
    srand48(1);
    for (size_t shape = 0; shape < sizeof shapes / sizeof *shapes; shape++) {
        for (int64_t i = 0; i < MANY; i++)
            buffers[i] = make_buffer(shape, i);
        double seconds = heuristic_row(shapes[shape], buffers, MANY, offsets, &over);
        slowest = seconds > slowest ? seconds : slowest;
    }
    printf("\n100,000 buffers in under a second: %s\n", judge(slowest < 1));
    if (worst >= 0)
        printf("The files within 5%% of the lower bound: %s\n", judge(worst <= 5));
}

int main(int argc, char **argv)
{
    const char *peer = argc > 2 && strcmp(argv[1], "--minimalloc") == 0 ? argv[2] : NULL;
    char **paths = argv + (peer ? 3 : 1);
    if (*paths && **paths == '-') {
        fputs("Usage: planning [--minimalloc PROGRAM] [FILE]...\n", stderr);
        return EXIT_USAGE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    search_files(paths, peer);
    plan_quickly(paths);
    return missed;
}
