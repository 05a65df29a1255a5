/* Sizes, variables, the log hook, the host's memory, and the buckets. */
#include "core/error.h"
#include "ctx/device/device.h"
#include "pool/range/buckets.h"
#include "support.h"
#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static const struct {
    const char *text;
    size_t bytes; /* with 1000 as the total */
} good_sizes[] = {
    {"8G", 8 * GIB},
    {"8GB", 8 * GIB},
    {"8 GiB", 8 * GIB},
    {"8gi", 8 * GIB},
    {"0.5g", GIB / 2},
    {".5K", 512},
    {" 12 m\r", 12 * MIB},
    {"\"2T\"", 2048 * GIB},
    {"4096", 4096},
    {"7 bytes", 7},
    {"50%", 500},
    {"12.5 %", 125},
    {"0.0001%", 1},
    {"0", 0},
    {"0%", 0},
    {"None", 0},
    {"", 0},
    {"\xef\xbb\xbf"
     "1k",
     KIB},
    {"8\xc2\xa0GB", 8 * GIB},
};

static const struct {
    const char *text, *words;
} bad_sizes[] = {
    {"-1", "negative"},
    {"1,5G", "comma"},
    {"1,024", "comma"},
    {"8X", "unit"},
    {"8GiBs", "unit"},
    {"1e9", "unit"},
    {"0x10", "unit"},
    {"lots", "number"},
    {"G", "number"},
    {"101%", "100%"},
    {"0.5", "fraction"},
    {"0.0000001k", "one byte"},
    {"99999999999999999999", "too large"},
    {"9000000T", "too large"},
};

START_TEST(sizes_are_read_as_people_write_them)
{
    dp_size size;
    for (size_t i = 0; i < COUNT(good_sizes); i++) {
        ck_assert_msg(!dp_size_parse(good_sizes[i].text, &size), "%s", good_sizes[i].text);
        ck_assert_uint_eq(dp_size_resolve(size, 1000), good_sizes[i].bytes);
    }
    for (size_t i = 0; i < COUNT(bad_sizes); i++) {
        const char *problem = dp_size_parse(bad_sizes[i].text, &size);
        ck_assert_msg(problem && strstr(problem, bad_sizes[i].words), "%s", bad_sizes[i].text);
    }
    ck_assert_str_eq(dp_size_format(1023).text, "1023 B");
    ck_assert_str_eq(dp_size_format(8 * GIB).text, "8 GiB");
    ck_assert_str_eq(dp_size_format(3 * MIB / 2).text, "1.50 MiB");
    ck_assert_str_eq(dp_size_format(SIZE_MAX).text, "16.00 EiB");
}

static const char *const unreadable[][2] = {
    {"DEVPOOL_GPU_LIMIT", "8 gigs"},     {"DEVPOOL_GPU3_LIMIT", "-1"},
    {"DEVPOOL_HOST_LIMIT", "1,5G"},      {"DEVPOOL_GPU_POLICY", "best"},
    {"DEVPOOL_GPU_PAGE_SIZE", "3M"},     {"DEVPOOL_STREAM_WAITS", "maybe"},
    {"DEVPOOL_SIM_MEMORY", "1,5G"},      {"DEVPOOL_CPU_RESERVE", "120"},
    {"DEVPOOL_PINNED_LIMIT", "\x1b[2J"},
};

START_TEST(an_unreadable_variable_fails_allocations_by_name)
{
    void *ptr = NULL;
    setenv(unreadable[_i][0], unreadable[_i][1], 1);
    FAILS(devpool_malloc(&ptr, 1), CONFIG, unreadable[_i][0]);
    FAILS(devpool_malloc_host(&ptr, 1), CONFIG, unreadable[_i][0]);
    ck_assert_ptr_null(ptr);
    ck_assert_ptr_null(strchr(devpool_last_error(), '\x1b'));
}

static void append(void *text, devpool_log_level level, const char *message)
{
    size_t used = strlen(text);
    snprintf((char *)text + used, 2048 - used, "%d %s\n", (int)level, message);
}

START_TEST(a_misspelt_variable_gets_a_hint)
{
    char text[2048] = "";
    void *ptr;
    setenv("DEVPOOL_GPU_LIMT", "1G", 1);
    setenv("devpool_host_limit", "1G", 1);
    setenv("DEVPOOL_GPU_12_LIMIT", "1G", 1);
    setenv("DEVPOOL_GPU1_LIMIT", "1G", 1);
    devpool_set_log_hook(append, text);
    OK(devpool_malloc(&ptr, 1));
    EXPECT(strstr(text, "2 DEVPOOL_GPU_LIMT is not a devpool variable; did you mean "
                        "DEVPOOL_GPU_LIMIT?"));
    EXPECT(strstr(text, "did you mean DEVPOOL_HOST_LIMIT?"));
    EXPECT(strstr(text, "did you mean DEVPOOL_GPU12_LIMIT?"));
    EXPECT(!strstr(text, "DEVPOOL_GPU1_LIMIT"));
}

START_TEST(structs_of_other_releases_work)
{
    devpool_pool *pool = new_pool("cpu", (devpool_pool_options){0});
    struct {
        devpool_pool_options known;
        size_t later;
    } options = {.known.struct_size = sizeof options};
    devpool_pool_stats stats = {.struct_size = offsetof(devpool_pool_stats, peak_live_bytes),
                                .peak_live_bytes = 77};
    void *ptr = alloc(pool, 5, NULL);
    OK(devpool_pool_get_stats(pool, &stats));
    EXPECT(stats.live_bytes == 5 && stats.peak_live_bytes == 77);
    stats.struct_size = 0;
    FAILS(devpool_pool_get_stats(pool, &stats), INVALID, "struct_size");
    OK(devpool_pool_free(pool, ptr, NULL));
    finish(pool, "cpu");

    OK(devpool_pool_create("cpu", &options.known, &pool));
    finish(pool, "cpu");
    options.later = 1;
    FAILS(devpool_pool_create("cpu", &options.known, &pool), UNSUPPORTED,
          "newer than this library");
}

static void put(const char *root, const char *name, const char *text)
{
    char path[512];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    EXPECT(file && fputs(text, file) >= 0 && !fclose(file));
}

static int remove_one(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
    (void)file;
    (void)kind;
    (void)walk;
    return remove(path);
}

START_TEST(host_memory_respects_the_cgroup)
{
    char root[] = "/tmp/devpool-cgroup-XXXXXX";
    size_t free_bytes, total;
    EXPECT(mkdtemp(root));
    put(root, "proc/meminfo", "MemTotal: 8000 kB\nMemFree: 1 kB\nMemAvailable: 6000 kB\n");
    OK(dp_host_memory_under(root, &free_bytes, &total));
    EXPECT(total == 8000 * KIB && free_bytes == 6000 * KIB);

    if (_i == 0) { /* version 2, with the limit on an ancestor */
        put(root, "proc/self/cgroup", "0::/jobs/one\n");
        put(root, "sys/fs/cgroup/jobs/one/memory.max", "max\n");
        put(root, "sys/fs/cgroup/jobs/memory.max", "1000000\n");
        put(root, "sys/fs/cgroup/jobs/memory.current", "400000\n");
        put(root, "sys/fs/cgroup/jobs/memory.stat", "anon 1\ninactive_file 100000\n");
    } else { /* version 1, in a container */
        put(root, "proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n");
        put(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "1000000\n");
        put(root, "sys/fs/cgroup/memory/memory.usage_in_bytes", "300000\n");
    }
    OK(dp_host_memory_under(root, &free_bytes, &total));
    EXPECT(total == 1000000 && free_bytes == 700000);
    EXPECT(!nftw(root, remove_one, 8, FTW_DEPTH | FTW_PHYS));
}

START_TEST(buckets_find_a_fit_whenever_there_is_one)
{
    static dp_buckets buckets;
    static dp_range ranges[200];
    uint64_t seed = 1;
    for (int step = 0; step < 20000; step++) {
        dp_range *range = &ranges[random_below(&seed, COUNT(ranges))];
        size_t size = 32 + random_below(&seed, 1ull << random_below(&seed, 47));
        if (range->size)
            dp_buckets_remove(&buckets, range);
        range->size = range->size ? 0 : size;
        if (range->size) {
            dp_buckets_insert(&buckets, range, dp_bucket_of(size));
            EXPECT(dp_buckets_exact(&buckets, size, SIZE_MAX)->size == size);
        }
        size += random_below(&seed, 2);
        size_t best = SIZE_MAX;
        for (size_t i = 0; i < COUNT(ranges); i++)
            best = ranges[i].size >= size ? dp_min(best, ranges[i].size) : best;
        const dp_range *found = dp_buckets_fit(&buckets, size, SIZE_MAX);
        EXPECT(found ? found->size >= size && found->size - best <= best / 32 : best == SIZE_MAX);
    }
}

START_TEST(buckets_descend_over_every_range_that_is_large_enough)
{
    static dp_buckets buckets;
    static dp_range ranges[200];
    uint64_t seed = 2;
    size_t expected = 0, before = DP_LAST_RESORT;
    EXPECT(!dp_buckets_descend(&buckets, NULL, MIB));
    for (size_t i = 0; i < COUNT(ranges); i++) {
        size_t size = ranges[i].size = 32 + random_below(&seed, 1ull << random_below(&seed, 47));
        dp_buckets_insert(&buckets, &ranges[i], i < 3 ? DP_LAST_RESORT : dp_bucket_of(size));
        expected += i < 3 || size >= MIB;
    }
    for (const dp_range *r = NULL; (r = dp_buckets_descend(&buckets, r, MIB)); expected--) {
        EXPECT(r->bucket <= before && (r->size >= MIB || r->bucket == DP_LAST_RESORT));
        before = r->bucket;
    }
    ck_assert_uint_eq(expected, 0);
}

int main(void)
{
    const test_case cases[] = {
        {sizes_are_read_as_people_write_them, SIM_ONLY, 0},
        {an_unreadable_variable_fails_allocations_by_name, SIM_ONLY, COUNT(unreadable)},
        {a_misspelt_variable_gets_a_hint, SIM_ONLY, 0},
        {structs_of_other_releases_work, SIM_ONLY, 0},
        {host_memory_respects_the_cgroup, SIM_ONLY, 2},
        {buckets_find_a_fit_whenever_there_is_one, SIM_ONLY, 0},
        {buckets_descend_over_every_range_that_is_large_enough, SIM_ONLY, 0},
    };
    return run_tests("core", cases, COUNT(cases));
}
