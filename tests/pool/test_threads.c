/* Threads on one pool: the biased lock, and the streams' caches. */
#include "pool/block.h"
#include "support.h"
#include <devpool/observe.h>
#include <sys/wait.h>
#include <unistd.h>

#define LIMIT (512 * MIB) /* a bound stream parks up to 4 MiB, and a raw one 1 MiB */
#define SIZE (100 * KIB)

static devpool_pool *pool;

/* As if threads had been waiting for each other. */
static void contend(void)
{
    dp_pool_lock(pool);
    for (int i = 0; i < 1000; i++)
        dp_stream_caches_note_wait(pool);
    pool->caches.since = dp_now_us();
    dp_pool_unlock(pool);
}

typedef struct census {
    size_t parked;
    unsigned open;
} census;

static census take_census(void)
{
    census sum = {0};
    dp_pool_lock(pool);
    dp_stream_caches_lock(pool);
    DP_EACH_STREAM_CACHE (cache, pool) {
        sum.parked += cache->parked;
        sum.open += cache->lane != NULL;
    }
    dp_stream_caches_unlock(pool);
    dp_pool_unlock(pool);
    return sum;
}

/* A stream that is old enough for a cache, and has memory at hand. */
static devpool_stream seasoned_stream(bool bound)
{
    devpool_stream stream = new_stream();
    if (bound)
        OK(devpool_pool_bind_stream(pool, stream));
    for (int i = 0; i < DP_YOUNG_FREES; i++)
        OK(devpool_pool_free(pool, alloc(pool, 8 * SIZE, stream), stream));
    return stream;
}

static void *cached_block(devpool_stream stream)
{
    /* The stream may first have to go to the slow path, for a fence or for memory. */
    for (int tries = 0; tries < 4; tries++) {
        contend();
        void *block = alloc(pool, SIZE, stream);
        const dp_range *range = *dp_block_at(pool, block);
        if (range && range->flags & DP_IN_STREAM_CACHE)
            return block;
        OK(devpool_pool_free(pool, block, stream));
    }
    fail_at(__FILE__, __LINE__, "no block was cached");
}

static void *parked_block(devpool_stream stream)
{
    void *block = cached_block(stream);
    OK(devpool_pool_free(pool, block, stream));
    EXPECT(take_census().parked >= SIZE);
    check_pool(pool);
    return block;
}

static void run_threads(int count, void *(*run)(void *), void *args, size_t size)
{
    pthread_t threads[16];
    for (int t = 0; t < count; t++)
        EXPECT(!pthread_create(&threads[t], NULL, run, (char *)args + (size_t)t * size));
    for (int t = 0; t < count; t++)
        EXPECT(!pthread_join(threads[t], NULL));
}

/* The lock. */

#define BURSTS 60
#define BURST 5000

static struct {
    dp_biased_lock lock;
    volatile uint64_t count, biased;
} shared;

static void *count_in_bursts(void *arg)
{
    for (int burst = 0; burst < BURSTS; burst++) {
        for (int i = 0; i < BURST; i++) {
            dp_biased_take(&shared.lock);
            uint64_t count = shared.count;
            shared.biased += shared.lock.held_by != &shared.lock.spin.taken;
            if (i == BURST - 1) /* so that others come while it is inside */
                dp_sleep_us(20);
            shared.count = count + 1;
            dp_biased_drop(&shared.lock);
        }
        dp_sleep_us(100);
    }
    return arg;
}

START_TEST(a_biased_lock_still_excludes_other_threads)
{
    int threads = _i ? DP_BIAS_SEATS + 4 : 3;
    bool biases = dp_bias_allow();
    count_in_bursts(NULL);
    EXPECT((shared.biased > 0) == biases);
    run_threads(threads, count_in_bursts, &shared, 0);
    ck_assert_uint_eq(shared.count, (uint64_t)(threads + 1) * BURSTS * BURST);
}

/* One thread, with caches turned on by hand. Variant 0 is on bound streams, 1 on raw ones. */

START_TEST(one_thread_gets_no_cache)
{
    pool = gpu_pool(LIMIT);
    devpool_stream streams[] = {seasoned_stream(true), seasoned_stream(false)};
    for (int i = 0; i < 20000; i++)
        OK(devpool_pool_free(pool, alloc(pool, SIZE, streams[i % 2]), streams[i % 2]));
    EXPECT(!pool->caches.first);
    finish(pool, gpu);
}

START_TEST(statistics_stay_exact)
{
    pool = gpu_pool(LIMIT);
    devpool_stream stream = seasoned_stream(!_i);
    void *first = parked_block(stream);
    devpool_pool_stats before = stats_of(pool);
    EXPECT(!before.live_bytes && !before.live_blocks && before.free_bytes == before.reserved_bytes);

    EXPECT(alloc(pool, SIZE - 999, stream) == first);
    for (int closed = 0; closed < 2; closed++) {
        devpool_pool_stats s = stats_of(pool);
        EXPECT(s.live_bytes == SIZE - 999 && s.live_blocks == 1);
        EXPECT(s.allocations == before.allocations + 1 && s.hits == before.hits + 1);
        EXPECT(s.bucket_live_bytes[16] == SIZE - 999 && s.bucket_live_blocks[16] == 1);
        OK(devpool_pool_reset_peaks(pool));
        EXPECT(stats_of(pool).peak_live_bytes == SIZE - 999);
        check_pool(pool);
    }
    OK(devpool_pool_free(pool, first, stream));
    finish(pool, gpu);
}

START_TEST(a_parked_block_is_not_live)
{
    pool = gpu_pool(LIMIT);
    devpool_stream stream = seasoned_stream(!_i), other = seasoned_stream(!_i);
    devpool_share_handle handle;
    FAILS(devpool_pool_free(pool, parked_block(stream), stream), BAD_POINTER, "freed twice");
    FAILS(devpool_pool_free(pool, parked_block(stream), other), BAD_POINTER, "freed twice");
    FAILS(devpool_pool_free(pool, parked_block(stream), NO_STREAM), BAD_POINTER, "freed twice");
    FAILS(devpool_pool_free(pool, (char *)parked_block(stream) + 256, stream), BAD_POINTER,
          "freed twice");
    FAILS(devpool_pool_use(pool, parked_block(stream), other), BAD_POINTER, "not live");
    FAILS(devpool_pool_find(pool, parked_block(stream), NULL, NULL), BAD_POINTER, "not live");
    FAILS(devpool_pool_tag(pool, parked_block(stream), "tag"), BAD_POINTER, "not live");
    FAILS(devpool_share_export(pool, parked_block(stream), &handle), BAD_POINTER, "not live");

    char *live = cached_block(stream);
    FAILS(devpool_pool_free(pool, &handle, stream), BAD_POINTER, "not from this");
    FAILS(devpool_pool_free(pool, live + 256, stream), BAD_POINTER, "interior");
    OK(devpool_pool_free(pool, live, stream));
    live = cached_block(stream);
    FAILS(devpool_pool_destroy(pool), BUSY, "1 live blocks, of 100 KiB");
    OK(devpool_pool_free(pool, live, stream));
    parked_block(stream);
    finish(pool, gpu);
}

START_TEST(a_block_that_another_stream_had_is_not_parked)
{
    pool = gpu_pool(LIMIT);
    devpool_stream stream = seasoned_stream(!_i), other = seasoned_stream(!_i);
    for (int marks = 0; marks < 2; marks++) {
        void *block = cached_block(stream);
        OK(work->fill(stream, block, SIZE, 1));
        wait_for(other, stream);
        stall(other);
        OK(work->check(other, block, SIZE, 1));
        if (marks)
            OK(devpool_pool_use(pool, block, other));
        OK(devpool_pool_free(pool, block, marks ? stream : other));
        EXPECT(take_census().parked == 0);
        void *next = alloc(pool, SIZE, stream);
        OK(work->fill(stream, next, SIZE, 2));
        expect_no_faults();
        OK(devpool_pool_free(pool, next, NO_STREAM));
    }
    finish(pool, gpu);
}

START_TEST(a_new_stream_does_not_inherit_the_cache_of_its_handle)
{
    pool = gpu_pool(LIMIT);
    devpool_stream stream = seasoned_stream(!_i);
    void *block = cached_block(stream);
    OK(work->fill(stream, block, SIZE, 1));
    stall(stream);
    OK(work->check(stream, block, SIZE, 1));
    OK(devpool_pool_free(pool, block, stream));
    if (!_i)
        OK(devpool_pool_unbind_stream(pool, stream));
    OK(runtime->stream_destroy(stream));

    stream = new_stream();
    if (!_i)
        OK(devpool_pool_bind_stream(pool, stream));
    block = alloc(pool, SIZE, stream);
    OK(work->fill(stream, block, SIZE, 2));
    OK(devpool_pool_free(pool, block, stream));
    expect_no_faults();
    EXPECT(_i || stats_of(pool).device_events == 0);
    finish(pool, gpu);
}

START_TEST(a_capture_neither_takes_from_a_cache_nor_parks)
{
    pool = gpu_pool(LIMIT);
    devpool_stream stream = seasoned_stream(!_i);
    void *input = cached_block(stream), *graph;
    parked_block(stream);
    if (!_i)
        OK(devpool_capture_begin());
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    size_t parked = take_census().parked;
    void *scratch = alloc(pool, SIZE, stream);
    OK(work->fill(stream, scratch, SIZE, 1));
    OK(devpool_pool_free(pool, input, stream));
    OK(devpool_pool_free(pool, scratch, stream));
    EXPECT(take_census().parked == parked);
    OK(work->capture_end(stream, &graph));
    if (!_i)
        OK(devpool_capture_end());
    EXPECT(stats_of(pool).pending_bytes == 2 * SIZE);
    OK(work->graph_destroy(graph));
    finish(pool, gpu);
}

START_TEST(what_is_parked_comes_back_when_it_is_needed)
{
    pool = gpu_pool(LIMIT);
    devpool_pool *rival = new_pool(gpu, (devpool_pool_options){0});
    devpool_stream stream = seasoned_stream(!_i), other = new_stream();

    parked_block(stream);
    OK(devpool_pool_free(pool, alloc(pool, LIMIT, other), other));
    OK(devpool_pool_trim(pool, 0));

    parked_block(stream);
    OK(devpool_pool_free(rival, alloc(rival, LIMIT, other), other));
    OK(devpool_pool_destroy(rival));

    parked_block(stream);
    OK(devpool_pool_trim(pool, 0));
    EXPECT(stats_of(pool).reserved_bytes == 0);

    parked_block(stream);
    OK(devpool_limit_set(gpu, LIMIT / 2));
    EXPECT(take_census().open == 0);
    finish(pool, gpu);
}

START_TEST(a_cache_keeps_to_its_budget_and_its_entries)
{
    static void *blocks[3 * DP_STREAM_CACHE_ENTRIES];
    pool = gpu_pool(LIMIT);
    devpool_stream stream = seasoned_stream(!_i);
    for (size_t size = 256; size <= 16 * KIB; size *= 8) {
        for (int round = 0; round < 2; round++) {
            contend();
            for (size_t i = 0; i < COUNT(blocks); i++)
                blocks[i] = alloc(pool, size, stream);
            EXPECT(stats_of(pool).live_bytes == size * COUNT(blocks));
            for (size_t i = 0; i < COUNT(blocks); i++) {
                OK(devpool_pool_free(pool, blocks[i], stream));
                if (i % 64 == 0)
                    check_pool(pool);
            }
        }
    }
    EXPECT(pool->caches.first && pool->caches.first->budget <= LIMIT / 128);
    finish(pool, gpu);
}

START_TEST(caches_end_when_the_threads_have_gone)
{
    pool = gpu_pool(LIMIT);
    devpool_stream streams[DP_MOST_STREAM_CACHES + 8];
    for (size_t s = 0; s < COUNT(streams); s++)
        streams[s] = seasoned_stream(true);
    for (int round = 0; round < 2; round++) {
        for (size_t s = 0; s < COUNT(streams); s++) {
            contend();
            OK(devpool_pool_free(pool, alloc(pool, SIZE, streams[s]), streams[s]));
        }
    }
    EXPECT(take_census().open == DP_MOST_STREAM_CACHES);
    check_pool(pool);
    for (int review = 0; review < 2; review++) {
        pool->caches.since = 0;
        void *block;
        OK(devpool_pool_alloc_aligned(pool, SIZE, MIB, streams[0], &block));
        OK(devpool_pool_free(pool, block, streams[0]));
    }
    EXPECT(!dp_stream_caches_are_on(pool));
    finish(pool, gpu);
}

START_TEST(tags_and_snapshots_see_through_caches)
{
    char path[] = "/tmp/devpool-threads-XXXXXX";
    close(mkstemp(path));
    pool = gpu_pool(LIMIT);
    devpool_stream stream = seasoned_stream(true);
    parked_block(stream);
    OK(devpool_snapshot_write(path));
    unlink(path);
    EXPECT(take_census().open == 0);

    void *tagged = cached_block(stream), *plain = cached_block(stream);
    devpool_tag_stats tag = {.struct_size = sizeof tag};
    OK(devpool_pool_tag(pool, tagged, "kept"));
    OK(devpool_pool_free(pool, plain, stream));
    OK(devpool_pool_get_tag_stats(pool, 0, &tag));
    EXPECT(tag.live_bytes == SIZE && stats_of(pool).live_bytes == SIZE);
    OK(devpool_pool_free(pool, tagged, stream));
    finish(pool, gpu);
}

/* Real threads. */

static atomic_bool stopping;

static void *churn(void *arg)
{
    devpool_stream stream = *(devpool_stream *)arg;
    OK(work->select(0));
    while (!stopping)
        OK(devpool_pool_free(pool, alloc(pool, SIZE, stream), stream));
    return NULL;
}

START_TEST(contention_turns_caches_on_and_a_fork_finds_their_locks_free)
{
    pool = gpu_pool(LIMIT);
    pthread_t threads[3];
    devpool_stream streams[COUNT(threads)];
    for (size_t t = 0; t < COUNT(threads); t++)
        streams[t] = seasoned_stream(true);
    for (size_t t = 0; t < COUNT(threads); t++)
        EXPECT(!pthread_create(&threads[t], NULL, churn, &streams[t]));
    /* Threads that share one core hardly meet by themselves, so this one gets in their way. */
    while (take_census().open < COUNT(threads)) {
        dp_pool_lock(pool);
        dp_sleep_us(50);
        pool->caches.since = dp_now_us(); /* waits add up, however slow the machine */
        dp_pool_unlock(pool);
        dp_sleep_us(50);
    }
    for (int forks = 0; forks < 8; forks++) {
        int status = 1;
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            _exit(stats_of(pool).live_blocks > COUNT(threads) || dp_pool_check(pool));
        }
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
    }
    stopping = true;
    for (size_t t = 0; t < COUNT(threads); t++)
        EXPECT(!pthread_join(threads[t], NULL));
    EXPECT(stats_of(pool).live_blocks == 0);
    finish(pool, gpu);
}

#define WORKERS 4
#define SLOTS 24
#define DISTURB_EVERY 64
#define STEPS 4000

typedef struct block {
    void *ptr;
    size_t size;
    uint64_t pattern;
    devpool_stream stream;
} block;

typedef struct worker {
    uint64_t seed, allocations;
    uint64_t cached; /* how often it found blocks parked */
    devpool_stream stream;
    block blocks[SLOTS];
} worker;

static worker workers[WORKERS];
static pthread_mutex_t post_lock = PTHREAD_MUTEX_INITIALIZER;
static block post; /* on its way from one worker to another */

static void drop(block *b, devpool_stream stream)
{
    if (!b->ptr)
        return;
    if (b->stream != stream)
        wait_for(stream, b->stream);
    OK(work->check(stream, b->ptr, b->size, b->pattern));
    OK(devpool_pool_free(pool, b->ptr, stream));
    b->ptr = NULL;
}

static void step(worker *w, block *b)
{
    uint64_t way = random_below(&w->seed, 256);
    devpool_stream other = workers[random_below(&w->seed, WORKERS)].stream;
    if (!b->ptr) {
        *b = (block){.size = 1 + random_below(&w->seed, way ? 256u << way % 10 : 32 * MIB),
                     .pattern = w->seed,
                     .stream = w->stream};
        devpool_status status = devpool_pool_alloc(pool, b->size, w->stream, &b->ptr);
        if (status != DEVPOOL_OK) {
            FAILS(status, OUT_OF_MEMORY, "limit");
            return;
        }
        w->allocations++;
        OK(work->fill(w->stream, b->ptr, b->size, b->pattern));
    } else if (way < 8) {
        pthread_mutex_lock(&post_lock);
        block mail = post;
        post = *b;
        pthread_mutex_unlock(&post_lock);
        *b = mail;
    } else if (way < 12) {
        wait_for(other, b->stream);
        OK(devpool_pool_use(pool, b->ptr, other));
        OK(work->check(other, b->ptr, b->size, b->pattern));
    } else if (way < 16) {
        void *start;
        size_t usable;
        OK(devpool_pool_find(pool, (char *)b->ptr + b->size / 2, &start, &usable));
        EXPECT(start == b->ptr && usable >= b->size);
    } else {
        drop(b, way < 24 ? other : w->stream);
    }
}

static void disturb(worker *w)
{
    uint64_t way = random_below(&w->seed, 64);
    w->cached += take_census().parked > 0;
    if (way == 0) {
        OK(devpool_pool_trim(pool, 0));
    } else if (way == 1) {
        OK(devpool_limit_set(gpu, (64 + random_below(&w->seed, 64)) * MIB));
    } else if (way == 2) {
        OK(devpool_pool_bind_stream(pool, w->stream));
        for (int i = 0; i < 100; i++)
            step(w, &w->blocks[i % SLOTS]);
        OK(devpool_pool_unbind_stream(pool, w->stream));
    } else if (way < 8) {
        OK(work->spin(w->stream, 100000));
    } else if (way < 16) {
        devpool_pool_stats s = stats_of(pool);
        EXPECT(s.live_bytes + s.free_bytes <= s.reserved_bytes);
        EXPECT(s.live_bytes <= s.peak_live_bytes && s.live_blocks <= WORKERS * SLOTS + 1);
    } else if (way < 24) {
        check_pool(pool);
    } else {
        contend();
    }
}

static void *work_through(void *arg)
{
    worker *w = arg;
    OK(work->select(0));
    for (int i = 0; i < STEPS; i++) {
        step(w, &w->blocks[random_below(&w->seed, SLOTS)]);
        if (i % DISTURB_EVERY == 0)
            disturb(w);
    }
    return NULL;
}

/* Streams are bound, raw, or some of each. TEST_SEED gives other seeds. */
START_TEST(threads_never_share_a_block)
{
    const char *seed = getenv("TEST_SEED");
    setenv("DEVPOOL_GPU_BACKING", _i == 3 ? "segments" : "pages", 1);
    pool = gpu_pool(128 * MIB);
    for (int t = 0; t < WORKERS; t++)
        workers[t] =
            (worker){.seed = (seed ? strtoull(seed, NULL, 10) * 100 : 0) + (uint64_t)(10 * _i + t),
                     .stream = seasoned_stream(_i < 2 ? !_i : t % 2)};
    uint64_t allocations = stats_of(pool).allocations, cached = 0;
    for (int round = 0; round < 2; round++) {
        run_threads(WORKERS, work_through, workers, sizeof *workers);
        size_t live = post.ptr ? post.size : 0;
        for (worker *w = workers; w < workers + WORKERS; w++)
            for (const block *b = w->blocks; b < w->blocks + SLOTS; b++)
                live += b->ptr ? b->size : 0;
        ck_assert_uint_eq(stats_of(pool).live_bytes, live);
    }
    for (worker *w = workers; w < workers + WORKERS; w++) {
        allocations += w->allocations;
        cached += w->cached;
        for (block *b = w->blocks; b < w->blocks + SLOTS; b++)
            drop(b, w->stream);
    }
    drop(&post, workers[0].stream);
    expect_no_faults();
    ck_assert_uint_eq(stats_of(pool).allocations, allocations);
    ck_assert_uint_gt(cached, 2 * WORKERS * (STEPS / DISTURB_EVERY) / 10);
    finish(pool, gpu);
}

int main(void)
{
    const test_case cases[] = {
        {a_biased_lock_still_excludes_other_threads, ANYWHERE, 2},
        {one_thread_gets_no_cache, SIM_ONLY, 0},
        {statistics_stay_exact, SIM_ONLY, 2},
        {a_parked_block_is_not_live, SIM_ONLY, 2},
        {a_block_that_another_stream_had_is_not_parked, ANYWHERE, 2},
        {a_new_stream_does_not_inherit_the_cache_of_its_handle, ANYWHERE, 2},
        {a_capture_neither_takes_from_a_cache_nor_parks, SIM_ONLY, 2},
        {what_is_parked_comes_back_when_it_is_needed, SIM_ONLY, 2},
        {a_cache_keeps_to_its_budget_and_its_entries, SIM_ONLY, 2},
        {caches_end_when_the_threads_have_gone, SIM_ONLY, 0},
        {tags_and_snapshots_see_through_caches, SIM_ONLY, 0},
        {contention_turns_caches_on_and_a_fork_finds_their_locks_free, SIM_ONLY, 0},
        {threads_never_share_a_block, ANYWHERE, 4},
    };
    return run_tests("threads", cases, COUNT(cases));
}
