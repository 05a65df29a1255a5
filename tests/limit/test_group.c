/* One limit for several processes. */
#include "core/lock.h"
#include "limit/ledger.h"
#include "peer.h"
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define REFUSED DEVPOOL_ERROR_OUT_OF_MEMORY

static const char *directory;
static char warning[1024];
static void *block;

static void keep_warning(void *arg, devpool_log_level level, const char *message)
{
    (void)arg, (void)level;
    snprintf(warning, sizeof warning, "%s", message);
}

static void share(const char *limit)
{
    directory = new_group();
    setenv("DEVPOOL_GROUP_GPU_LIMIT", limit, 1);
    devpool_set_log_hook(keep_warning, NULL);
}

static devpool_pool *own_pool(void)
{
    OK(work->select(0));
    return new_pool(gpu, (devpool_pool_options){0});
}

static const char *group_scope(void)
{
    return on_gpu ? "group/gpu:0" : "group/sim:0";
}

static const char *ledger_path(void)
{
    static char path[256];
    snprintf(path, sizeof path, "%s/devpool.u%u.group.SIM-%s.Team-1", directory, geteuid(),
             "00000000-0000-0000-0000-000000000000");
    return path;
}

#define EVENTUALLY(condition)                                                                      \
    for (int tries = 0; !(condition); dp_sleep_us(5000))                                           \
    EXPECT(++tries < 4000)

START_TEST(two_take_turns_to_need_most_of_the_limit)
{
    share("8G");
    peer two[] = {start_peer(NULL), start_peer(NULL)};
    uint64_t began = 0;
    for (int turn = 0; turn < 10; turn++) {
        began = turn == 2 ? dp_now_us() : began;
        OK(ask(&two[turn % 2], TAKE, 7 * GIB));
        OK(ask(&two[turn % 2], DROP, 0));
    }
    printf("%s: a turn of 7 GiB under 8 GiB takes %.1f ms\n", gpu,
           (double)(dp_now_us() - began) / 8000);
    OK(ask(&two[0], TAKE, 7 * GIB));
    EXPECT(ask(&two[1], TAKE, 7 * GIB) == REFUSED);
    EXPECT(limit_of(group_scope()).held_bytes >= 7 * GIB);
    EXPECT(limit_of(group_scope()).held_bytes <= 8 * GIB);
}
END_TEST

START_TEST(memory_freed_on_a_raw_stream_is_given_back_too)
{
    share("1G");
    peer other = start_peer(NULL);
    OK(ask(&other, TAKE, 64 * MIB));
    OK(ask(&other, TAKE, 900 * MIB));
    OK(ask(&other, DROP_RAW, 0));
    alloc(own_pool(), 1020 * MIB, NULL);
}
END_TEST

/* Project-HAMi/HAMi-core#273 */
START_TEST(of_two_that_ask_at_once_exactly_one_wins)
{
    share("1G");
    setenv("DEVPOOL_GPU_BACKING", _i ? "segments" : "pages", 1);
    peer two[] = {start_peer(NULL), start_peer(NULL)};
    for (int round = 0; round < (on_gpu ? 20 : 1000); round++) {
        tell(&two[round % 2], TAKE, 600 * MIB);
        tell(&two[!(round % 2)], TAKE, 600 * MIB);
        devpool_status first = hear(&two[0]), second = hear(&two[1]);
        EXPECT(first + second == DEVPOOL_OK + REFUSED);
        OK(ask(&two[second == DEVPOOL_OK], DROP, 0));
        if (round % 4)
            OK(ask(&two[second == DEVPOOL_OK], TRIM, 0));
    }
}
END_TEST

/* Variants: plain; it leaves a forked child behind; it is in another PID namespace.
 * Project-HAMi/HAMi-core#248 */
START_TEST(a_killed_member_gives_its_share_back)
{
    share("1G");
    peer victim = _i == 2 ? start_peer_in_namespace() : start_peer(NULL);
    if (!victim.pid) {
        puts("no PID namespace can be made here, so the member is an ordinary one");
        victim = start_peer(NULL);
    }
    OK(ask(&victim, TAKE, 600 * MIB));
    if (_i == 1)
        OK(ask(&victim, FORK, 0));
    devpool_pool *pool = own_pool();
    FAILS(devpool_pool_alloc(pool, 900 * MIB, NULL, &block), OUT_OF_MEMORY,
          "1 GiB that group \"Team-1\" shares");
    kill_peer(&victim);
    if (_i == 2) /* it dies a moment after the process that made the namespace */
        EVENTUALLY(limit_of(group_scope()).held_bytes < 600 * MIB);
    alloc(pool, 900 * MIB, NULL);
}
END_TEST

START_TEST(a_stopped_member_blocks_nobody_and_is_named)
{
    char words[64];
    share("1G");
    peer other = start_peer(NULL);
    OK(ask(&other, TAKE, 600 * MIB));
    OK(ask(&other, DROP, 0));
    EXPECT(!kill(other.pid, SIGSTOP) && waitpid(other.pid, NULL, WUNTRACED) == other.pid);
    devpool_pool *pool = own_pool();
    alloc(pool, 400 * MIB, NULL);
    snprintf(words, sizeof words, "600 MiB of it by process %d, which did not answer", other.pid);
    FAILS(devpool_pool_alloc(pool, 400 * MIB, NULL, &block), OUT_OF_MEMORY, words);
    EXPECT(!kill(other.pid, SIGCONT));
    EVENTUALLY(devpool_pool_alloc(pool, 400 * MIB, NULL, &block) == DEVPOOL_OK);
}
END_TEST

START_TEST(a_slow_member_is_waited_for_beside_a_stopped_one)
{
    share("1G");
    peer stopped = start_peer(NULL), slow = start_peer(NULL), needy = start_peer(NULL);
    OK(ask(&stopped, TAKE, 100 * MIB));
    EXPECT(!kill(stopped.pid, SIGSTOP) && waitpid(stopped.pid, NULL, WUNTRACED) == stopped.pid);
    EXPECT(ask(&needy, TAKE, GIB) == REFUSED);
    OK(ask(&slow, TAKE, 800 * MIB));
    OK(ask(&slow, DROP, 0));
    EXPECT(!kill(slow.pid, SIGSTOP) && waitpid(slow.pid, NULL, WUNTRACED) == slow.pid);
    tell(&needy, TAKE, 800 * MIB);
    dp_sleep_us(100000);
    EXPECT(!kill(slow.pid, SIGCONT));
    OK(hear(&needy));
}
END_TEST

START_TEST(a_member_that_is_stopped_in_its_turn_blocks_nobody)
{
    dp_shared_file file;
    share("1G");
    peer other = start_peer(NULL);
    OK(ask(&other, TAKE, 2 * MIB));
    OK(dp_shared_file_open(strrchr(ledger_path(), '/') + 1, &file));
    EXPECT(dp_ledger_post(&file, DP_COLUMN_HELD, 100, 0) && dp_ledger_take_turn(&file, GIB));
    OK(ask(&other, TAKE, 500 * MIB));
    OK(ask(&other, TAKE, 500 * MIB));
    dp_shared_file_close(&file);
}
END_TEST

START_TEST(an_allocation_can_wait_for_memory)
{
    share("1G");
    peer holder = start_peer(NULL), patient = start_peer("DEVPOOL_WAIT=1 min");
    peer brief = start_peer("DEVPOOL_WAIT=200ms");
    OK(ask(&holder, TAKE, 600 * MIB));
    tell(&patient, TAKE, 600 * MIB);
    uint64_t began = dp_now_us();
    EXPECT(ask(&brief, TAKE, 600 * MIB) == REFUSED && dp_now_us() - began >= 200000);
    OK(ask(&holder, DROP, 0));
    OK(hear(&patient));
}
END_TEST

/* Project-HAMi/HAMi#2125 */
START_TEST(a_limit_binds_though_the_first_member_named_none)
{
    share("1G");
    peer first = start_peer("DEVPOOL_GROUP_GPU_LIMIT"), second = start_peer(NULL);
    peer third = start_peer("DEVPOOL_GROUP_GPU_LIMIT");
    OK(ask(&first, TAKE, 100 * MIB));
    EXPECT(ask(&second, TAKE, 2 * GIB) == REFUSED && ask(&first, TAKE, GIB) == REFUSED);
    OK(ask(&third, TAKE, 924 * MIB));
    kill_peer(&second);
    EXPECT(ask(&third, TAKE, 2 * MIB) == REFUSED);
}
END_TEST

START_TEST(the_lowest_named_limit_holds_while_its_member_runs)
{
    share("2G");
    peer strict = start_peer("DEVPOOL_GROUP_GPU_LIMIT=1G");
    OK(ask(&strict, TAKE, 2 * MIB));
    devpool_pool *pool = own_pool();
    EXPECT(strstr(warning, "DEVPOOL_GROUP_GPU_LIMIT is 2 GiB") && strstr(warning, "is 1 GiB"));
    FAILS(devpool_pool_alloc(pool, 2 * GIB, NULL, &block), OUT_OF_MEMORY, "another member");
    kill_peer(&strict);
    alloc(pool, 2 * GIB, NULL);
}
END_TEST

START_TEST(a_limit_that_is_set_reaches_idle_members_and_ends_with_the_group)
{
    share("1G");
    peer idle = start_peer(NULL), later = start_peer(NULL);
    pid_t setter = fork_helper();
    if (!setter) {
        OK(ask(&idle, TAKE, 800 * MIB));
        OK(ask(&idle, DROP, 0));
        OK(devpool_limit_set(group_scope(), 100 * MIB));
        EVENTUALLY(limit_of(group_scope()).held_bytes <= 100 * MIB);
        EXPECT(ask(&idle, TAKE, 200 * MIB) == REFUSED);
        OK(devpool_limit_set(group_scope(), 4 * GIB));
        OK(ask(&idle, TAKE, 3 * GIB));
        _exit(0);
    }
    int status;
    EXPECT(waitpid(setter, &status, 0) == setter && status == 0);
    kill_peer(&idle);
    EXPECT(ask(&later, TAKE, 2 * GIB) == REFUSED);
}
END_TEST

START_TEST(host_and_pinned_limits_nest_and_own_limits_still_hold)
{
    share("1G");
    setenv("DEVPOOL_GROUP_HOST_LIMIT", "64M", 1);
    setenv("DEVPOOL_GROUP_PINNED_LIMIT", "32M", 1);
    setenv("DEVPOOL_GPU_LIMIT", "100M", 1);
    peer other = start_peer(NULL), stranger = start_peer("DEVPOOL_GROUP=other");
    FAILS(devpool_limit_charge("pinned", 34 * MIB), OUT_OF_MEMORY, "DEVPOOL_GROUP_PINNED_LIMIT");
    OK(ask(&other, TAKE_HOST, 40 * MIB));
    OK(ask(&stranger, TAKE_HOST, 64 * MIB));
    FAILS(devpool_limit_charge("pinned", 26 * MIB), OUT_OF_MEMORY, "DEVPOOL_GROUP_HOST_LIMIT");
    OK(devpool_limit_charge("pinned", 24 * MIB));
    EXPECT(limit_of("group/host").held_bytes == 64 * MIB);
    EXPECT(limit_of("group/pinned").held_bytes == 24 * MIB);
    FAILS(devpool_limit_charge(gpu, 102 * MIB), OUT_OF_MEMORY, "DEVPOOL_GPU_LIMIT");
    FAILS(devpool_limit_charge("group/host", 1), INVALID, "charge host itself");
    FAILS(devpool_limit_set("group/cpu", 1), INVALID, "no scope");
}
END_TEST

START_TEST(a_forked_child_has_a_share_of_its_own)
{
    int status;
    share("1G");
    setenv("DEVPOOL_GROUP_HOST_LIMIT", "64M", 1);
    devpool_pool *pool = new_pool("cpu", (devpool_pool_options){0});
    alloc(pool, 40 * MIB, NO_STREAM);
    pid_t child = fork_helper();
    if (!child) {
        alloc(pool, 24 * MIB, NO_STREAM);
        _exit(devpool_pool_alloc(pool, 2 * MIB, NO_STREAM, &block) != REFUSED);
    }
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    EXPECT(limit_of("group/host").held_bytes == 40 * MIB);
}
END_TEST

START_TEST(a_set_figure_is_charged_for_each_context)
{
    share("1G");
    setenv("DEVPOOL_CONTEXT_CHARGE", "400M", 1);
    peer second = start_peer(NULL), third = start_peer(NULL);
    devpool_pool *pool = own_pool();
    own_pool();
    EXPECT(limit_of(gpu).context_bytes == 400 * MIB && limit_of(gpu).held_bytes == 400 * MIB);
    OK(ask(&second, TAKE, 224 * MIB));
    FAILS(devpool_pool_alloc(pool, 1, NULL, &block), OUT_OF_MEMORY, "1 GiB held");
    EXPECT(ask(&third, TRIM, 0) == REFUSED);
}
END_TEST

/* Variants: the context is made by the measuring, or before it. */
START_TEST(a_context_is_measured_under_hamis_variables)
{
    devpool_pool *pool;
    size_t free_bytes, total_bytes;
    share("");
    unsetenv("DEVPOOL_GROUP");
    unsetenv("DEVPOOL_GROUP_GPU_LIMIT");
    setenv("CUDA_DEVICE_MEMORY_LIMIT", "4g", 1);
    if (_i)
        OK(work->select(0));
    OK(devpool_default_pool(gpu, &pool));
    size_t context = limit_of(gpu).context_bytes;
    OK(work->select(0));
    OK(runtime->memory_info(&free_bytes, &total_bytes));
    printf("%s: the context is charged %zu MiB, and the card has %zu MiB in use. %s\n", gpu,
           context / MIB, (total_bytes - free_bytes) / MIB, warning);
    EXPECT(on_gpu ? context > 32 * MIB && context <= total_bytes - free_bytes : context == 0);
    alloc(pool, dp_round_down(4 * GIB - context, 2 * MIB), NULL);
    FAILS(devpool_pool_alloc(pool, 2 * MIB, NULL, &block), OUT_OF_MEMORY,
          "CUDA_DEVICE_MEMORY_LIMIT");
}
END_TEST

static void damage(const char *path, int how)
{
    uint64_t seed = 1;
    unsigned char bytes[4096];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)random_below(&seed, 256);
    if (how == 0 || how == 1)
        EXPECT(!truncate(path, how ? 13 : 0));
    else if (how == 2)
        EXPECT(!unlink(path));
    else if (how == 3)
        EXPECT(pwrite(open(path, O_WRONLY), bytes, sizeof bytes, 0) == sizeof bytes);
    else
        EXPECT(pwrite(open(path, O_WRONLY), "\x63\0\0\0", 4, 8) == 4);
}

START_TEST(members_outlive_damage_to_their_files)
{
    char pattern[128];
    glob_t files;
    share("1G");
    peer two[] = {start_peer(NULL), start_peer(NULL)};
    OK(ask(&two[0], TAKE, 600 * MIB));
    OK(ask(&two[1], TAKE, 2 * MIB));
    snprintf(pattern, sizeof pattern, "%s/*", directory);
    EXPECT(!glob(pattern, 0, NULL, &files) && files.gl_pathc == 3);
    for (size_t i = 0; i < files.gl_pathc; i++)
        damage(files.gl_pathv[i], _i);
    globfree(&files);
    if (_i == 2)
        EVENTUALLY(limit_of(group_scope()).held_bytes == 602 * MIB);
    EXPECT(ask(&two[1], TAKE, 600 * MIB) == REFUSED);
    OK(ask(&two[0], DROP, 0));
    OK(ask(&two[1], TAKE, 600 * MIB));
}
END_TEST

START_TEST(a_file_of_another_version_is_refused_only_while_in_use)
{
    devpool_pool *pool;
    share("1G");
    peer other = start_peer(NULL);
    OK(ask(&other, TAKE, MIB));
    EXPECT(!kill(other.pid, SIGSTOP) && waitpid(other.pid, NULL, WUNTRACED) == other.pid);
    damage(ledger_path(), 4);
    FAILS(devpool_default_pool(gpu, &pool), SYSTEM, "version 99");
    kill_peer(&other);
    alloc(own_pool(), GIB, NULL);
}
END_TEST

START_TEST(a_planted_file_is_refused_and_left_alone)
{
    static const char *const causes[] = {"a link", "a link", "not a plain file", "other users",
                                         "someone else"};
    char target[128];
    struct stat about;
    devpool_pool *pool;
    share("1G");
    snprintf(target, sizeof target, "%s/precious", directory);
    close(open(target, O_CREAT | O_WRONLY, 0600));
    if (_i == 4 && geteuid() != 0)
        _i = 3;
    if (_i < 2)
        EXPECT(!(_i ? link : symlink)(target, ledger_path()));
    else if (_i == 2)
        EXPECT(!mkfifo(ledger_path(), 0600));
    else
        EXPECT(!close(open(ledger_path(), O_CREAT | O_WRONLY, 0600)) &&
               !(_i == 3 ? chmod(ledger_path(), 0666) : chown(ledger_path(), 12345, 12345)));
    FAILS(devpool_default_pool(gpu, &pool), SYSTEM, causes[_i]);
    EXPECT(!stat(ledger_path(), &about) && about.st_size == 0);
}
END_TEST

START_TEST(a_missing_directory_stops_only_a_shared_limit)
{
    devpool_pool *pool;
    share(_i ? "1G" : "none");
    EXPECT(!rmdir(directory));
    if (_i)
        FAILS(devpool_default_pool(gpu, &pool), SYSTEM, "DEVPOOL_DIR");
    else
        alloc(own_pool(), 2 * GIB, NULL);
}
END_TEST

/* Its seat outlasts the descriptor, and its new descriptor gets the same number. */
START_TEST(a_program_that_closes_every_descriptor_is_counted_once)
{
#ifndef __SANITIZE_THREAD__ /* it reports this very misuse */
    share("1G");
    peer other = start_peer(NULL);
    devpool_pool *pool = own_pool();
    alloc(pool, 600 * MIB, NULL);
    for (int ours = other.answers + 1; ours < other.answers + 8; ours++)
        close(ours);
    EXPECT(ask(&other, TAKE, 600 * MIB) == REFUSED);
    alloc(pool, 100 * MIB, NULL);
    EXPECT(ask(&other, TAKE, 400 * MIB) == REFUSED);
    OK(ask(&other, TAKE, 300 * MIB));
#endif
}
END_TEST

START_TEST(a_program_that_closes_our_files_keeps_its_own_intact)
{
    char own[128];
    struct stat about;
    share("1G");
    peer other = start_peer(NULL);
    devpool_pool *pool = own_pool();
    alloc(pool, 600 * MIB, NULL);
    snprintf(own, sizeof own, "%s/own", directory);
    close(open(ledger_path(), O_RDONLY));
    EXPECT(ask(&other, TAKE, 600 * MIB) == REFUSED);
#ifndef __SANITIZE_THREAD__ /* it reports this very misuse */
    int fd = open(own, O_CREAT | O_RDWR, 0600);
    for (int ours = other.answers + 1; ours < fd; ours++)
        EXPECT(dup2(fd, ours) == ours);
    EXPECT(ask(&other, TAKE, 600 * MIB) == REFUSED);
    alloc(pool, 100 * MIB, NULL);
    EXPECT(ask(&other, TAKE, 400 * MIB) == REFUSED);
    EXPECT(!fstat(fd, &about) && about.st_size == 0);
#endif
    (void)about;
}
END_TEST

/* Enough members for each to rely on the tally. They hold 2 MiB each. */
#define CROWD 10

static void start_crowd(peer crowd[CROWD])
{
    for (int i = 0; i < CROWD; i++)
        crowd[i] = start_peer("DEVPOOL_GPU_PAGE_SIZE=2M");
    for (int i = 0; i < CROWD; i++)
        OK(ask(&crowd[i], TAKE, 2 * MIB));
}

/* Variants: the file is whole; it is damaged in each way just after a member has grown. */
START_TEST(a_large_group_keeps_its_limit)
{
    peer crowd[CROWD];
    share("1G");
    start_crowd(crowd);
    peer *two = &crowd[CROWD - 2];
    for (int round = 0; round < (_i ? 0 : 200); round++) {
        tell(&two[round % 2], TAKE, 600 * MIB);
        tell(&two[!(round % 2)], TAKE, 600 * MIB);
        EXPECT(hear(&two[0]) + hear(&two[1]) == DEVPOOL_OK + REFUSED);
        for (int i = 0; i < 4; i++)
            OK(ask(&two[i % 2], i < 2 ? DROP : TRIM, 0));
    }
    OK(ask(&two[1], TAKE, 2 * MIB));
    OK(ask(&two[0], TAKE, 600 * MIB));
    if (_i)
        damage(ledger_path(), _i < 3 ? _i - 1 : _i);
    EXPECT(ask(&two[1], TAKE, 600 * MIB) == REFUSED);
    kill_peer(&two[0]);
    OK(ask(&two[1], TAKE, 900 * MIB));
}
END_TEST

static void post_as_before(const dp_shared_file *file, dp_column column, size_t value)
{
    EXPECT(dp_shared_file_lock(file, ((off_t)column * DP_SEATS + 100) << 48, (off_t)value + 1));
}

/* The first release's members lock all four columns, ring once, and then grow without a word. */
START_TEST(a_large_group_counts_a_member_that_keeps_no_tally)
{
    peer crowd[CROWD];
    dp_shared_file file;
    share("1G");
    start_crowd(crowd);
    OK(dp_shared_file_open(strrchr(ledger_path(), '/') + 1, &file));
    for (dp_column column = DP_COLUMN_HELD; column <= DP_COLUMN_ANSWERED; column++)
        post_as_before(&file, column, 0);
    dp_futex_signal(&file);
    OK(ask(&crowd[CROWD - 1], TAKE, 2 * MIB));
    post_as_before(&file, DP_COLUMN_HELD, 2 * (600 * MIB));
    EXPECT(ask(&crowd[CROWD - 1], TAKE, 600 * MIB) == REFUSED);
    dp_shared_file_close(&file);
}
END_TEST

/* Variants: a newcomer names it; it is set. */
START_TEST(a_large_group_follows_a_lower_limit)
{
    peer crowd[CROWD], *last = &crowd[CROWD - 1];
    share("1G");
    peer strict = start_peer("DEVPOOL_GROUP_GPU_LIMIT=100M");
    start_crowd(crowd);
    OK(ask(last, TAKE, 500 * MIB));
    OK(ask(last, DROP, 0));
    OK(_i ? devpool_limit_set(group_scope(), 100 * MIB) : ask(&strict, TRIM, 0));
    EVENTUALLY(limit_of(group_scope()).held_bytes <= 100 * MIB);
    EXPECT(ask(last - 1, TAKE, 100 * MIB) == REFUSED);
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {two_take_turns_to_need_most_of_the_limit, ANYWHERE, 0},
        {memory_freed_on_a_raw_stream_is_given_back_too, ANYWHERE, 0},
        {of_two_that_ask_at_once_exactly_one_wins, ANYWHERE, 2},
        {a_killed_member_gives_its_share_back, SIM_ONLY, 3},
        {a_killed_member_gives_its_share_back, ANYWHERE, 0},
        {a_stopped_member_blocks_nobody_and_is_named, ANYWHERE, 0},
        {a_slow_member_is_waited_for_beside_a_stopped_one, SIM_ONLY, 0},
        {a_member_that_is_stopped_in_its_turn_blocks_nobody, SIM_ONLY, 0},
        {an_allocation_can_wait_for_memory, SIM_ONLY, 0},
        {a_limit_binds_though_the_first_member_named_none, SIM_ONLY, 0},
        {the_lowest_named_limit_holds_while_its_member_runs, SIM_ONLY, 0},
        {a_limit_that_is_set_reaches_idle_members_and_ends_with_the_group, SIM_ONLY, 0},
        {host_and_pinned_limits_nest_and_own_limits_still_hold, SIM_ONLY, 0},
        {a_forked_child_has_a_share_of_its_own, SIM_ONLY, 0},
        {a_set_figure_is_charged_for_each_context, SIM_ONLY, 0},
        {a_context_is_measured_under_hamis_variables, ANYWHERE, 2},
        {members_outlive_damage_to_their_files, SIM_ONLY, 5},
        {a_file_of_another_version_is_refused_only_while_in_use, SIM_ONLY, 0},
        {a_large_group_keeps_its_limit, SIM_ONLY, 5},
        {a_large_group_counts_a_member_that_keeps_no_tally, SIM_ONLY, 0},
        {a_large_group_follows_a_lower_limit, SIM_ONLY, 2},
        {a_planted_file_is_refused_and_left_alone, SIM_ONLY, 5},
        {a_missing_directory_stops_only_a_shared_limit, SIM_ONLY, 2},
        {a_program_that_closes_every_descriptor_is_counted_once, SIM_ONLY, 0},
        {a_program_that_closes_our_files_keeps_its_own_intact, SIM_ONLY, 0},
    };
    return run_tests("group", cases, COUNT(cases));
}
