/* Tags, and the history that snapshots keep. */
#include "core/lock.h"
#include "core/text.h"
#include "observe/subject.h"
#include "support.h"
#include <stdio.h>
#include <string.h>

static devpool_tag_stats tag_of(devpool_pool *pool, const char *tag)
{
    devpool_tag_stats stats = {.struct_size = sizeof stats};
    for (size_t i = 0; strcmp(stats.tag, tag) != 0; i++)
        OK(devpool_pool_get_tag_stats(pool, i, &stats));
    return stats;
}

static void *allocate_untagged(void *pool)
{
    return alloc(pool, 7, NULL);
}

START_TEST(the_innermost_scope_of_the_thread_wins)
{
    pthread_t thread;
    devpool_pool *pool = gpu_pool(0);
    alloc(pool, 1, NULL);
    OK(devpool_tag_push("outer"));
    void *block = alloc(pool, 100, NULL);
    OK(devpool_tag_push("inner"));
    alloc(pool, 20, NULL);
    EXPECT(!pthread_create(&thread, NULL, allocate_untagged, pool) && !pthread_join(thread, NULL));
    OK(devpool_tag_pop());
    alloc(pool, 300, NULL);
    devpool_pool *later = new_pool("cpu", (devpool_pool_options){0});
    alloc(later, 5, NULL);
    OK(devpool_tag_pop());
    alloc(pool, 4000, NULL);
    EXPECT(tag_of(pool, "outer").live_bytes == 400 && tag_of(pool, "inner").live_bytes == 20);
    EXPECT(tag_of(later, "outer").live_bytes == 5 && tag_of(later, "inner").live_blocks == 0);

    OK(devpool_pool_tag(pool, (char *)block + 50, "inner"));
    EXPECT(tag_of(pool, "outer").live_bytes == 300 && tag_of(pool, "inner").live_blocks == 2);
    OK(devpool_pool_tag(pool, block, NULL));
    EXPECT(tag_of(pool, "inner").live_bytes == 20 && tag_of(pool, "inner").peak_live_bytes == 120);
    OK(devpool_pool_reset_peaks(pool));
    EXPECT(tag_of(pool, "inner").peak_live_bytes == 20);
}
END_TEST

START_TEST(every_way_to_free_is_counted)
{
    devpool_pool *pool =
        new_pool(_i == 2 ? "pinned" : gpu,
                 (devpool_pool_options){.policy = _i == 1 ? DEVPOOL_POLICY_PAGE : 0});
    OK(work->select(0));
    devpool_stream streams[] = {NULL, NO_STREAM, new_stream(), new_stream()};
    void *blocks[16] = {0};
    size_t sizes[16] = {0}, owners[16] = {0}, expected[3] = {0};
    static const char *const tags[] = {"a", "b", "c"};
    uint64_t seed = 3;
    OK(devpool_pool_bind_stream(pool, streams[2]));
    for (int step = 0; step < 3000; step++) {
        size_t i = random_below(&seed, COUNT(blocks));
        devpool_stream stream = streams[random_below(&seed, COUNT(streams))];
        if (blocks[i] && !random_below(&seed, 4))
            OK(devpool_pool_use(pool, blocks[i], streams[3]));
        OK(devpool_pool_free(pool, blocks[i], stream));
        expected[owners[i]] -= sizes[i];
        owners[i] = step < 3 ? (size_t)step : random_below(&seed, 3);
        sizes[i] = 1 + random_below(&seed, 2 * MIB);
        expected[owners[i]] += sizes[i];
        OK(devpool_tag_push(tags[owners[i]]));
        OK(devpool_pool_alloc_aligned(pool, sizes[i], step % 5 ? 1 : 4096, stream, &blocks[i]));
        OK(devpool_tag_pop());
        EXPECT(tag_of(pool, tags[owners[i]]).live_bytes == expected[owners[i]]);
    }
    check_pool(pool);
}
END_TEST

START_TEST(bad_tags_are_refused)
{
    char text[DEVPOOL_TAG_MAX + 1] = "";
    devpool_pool *pool = gpu_pool(0);
    FAILS(devpool_tag_pop(), INVALID, "no tag to pop");
    FAILS(devpool_tag_push(NULL), INVALID, "1 to 127 bytes");
    FAILS(devpool_tag_push(text), INVALID, "1 to 127 bytes");
    FAILS(devpool_tag_push(memset(text, 'x', DEVPOOL_TAG_MAX)), INVALID, "1 to 127 bytes");
    FAILS(devpool_pool_tag(pool, text, "1"), BAD_POINTER, "");
    void *block = alloc(pool, 1, NULL);
    for (int i = 1; i < DP_MAX_TAGS; i++) {
        snprintf(text, sizeof text, "%d", i);
        OK(devpool_pool_tag(pool, block, text));
    }
    FAILS(devpool_pool_tag(pool, block, "one more"), INVALID, "at most 4095");
    EXPECT(tag_of(pool, "4095").live_blocks == 1);
    for (int i = 0; i < 64; i++)
        OK(devpool_tag_push("1"));
    FAILS(devpool_tag_push("1"), INVALID, "64 deep");
    FAILS(devpool_snapshot_write("/nowhere/snapshot.json"), SYSTEM, "No such file");
}
END_TEST

START_TEST(a_long_history_keeps_its_peaks)
{
    static dp_history history;
    for (size_t tick = 0; tick < 5000; tick++) {
        dp_history_add(&history, &(devpool_pool_stats){.live_bytes = tick == 700 ? 9 : 1});
        history.began_us -= 100000;
    }
    size_t peaks = 0;
    for (size_t i = 0; i < history.count; i++)
        peaks += history.samples[i].live_bytes == 9;
    EXPECT(history.period_us == 1600000 && history.count >= 312 && peaks == 1);
}
END_TEST

START_TEST(times_and_utf8_are_read)
{
    uint64_t ms;
    EXPECT(!dp_duration_parse("1.5 s", &ms) && ms == 1500 && !dp_duration_parse("2m", &ms));
    EXPECT(ms == 120000 && !dp_duration_parse("0", &ms) && ms == 0);
    EXPECT(dp_duration_parse("1,5", &ms) && dp_duration_parse("25h", &ms) &&
           dp_duration_parse("s", &ms));
    EXPECT(dp_utf8_length("\xe2\x82\xac") == 3 && dp_utf8_length("\xf0\x9f\x98\x80") == 4);
    EXPECT(!dp_utf8_length("\xc0\x80") && !dp_utf8_length("\xed\xa0\x80") &&
           !dp_utf8_length("\xe2\x82"));
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {the_innermost_scope_of_the_thread_wins, SIM_ONLY, 0},
        {every_way_to_free_is_counted, SIM_ONLY, 3},
        {bad_tags_are_refused, SIM_ONLY, 0},
        {a_long_history_keeps_its_peaks, SIM_ONLY, 0},
        {times_and_utf8_are_read, SIM_ONLY, 0},
    };
    return run_tests("observe", cases, COUNT(cases));
}
