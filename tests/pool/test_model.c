/* Seeded random calls against a simple model, with the invariant checker after every step. */
#include "support.h"

#define SLOTS 96
#define PAGE (2 * MIB)

typedef struct block {
    char *ptr;
    size_t size, usable;
    devpool_stream stream;
} block;

typedef struct model {
    devpool_pool *pool;
    block blocks[SLOTS];
    devpool_stream streams[4];
    size_t live, peak, limit;
    bool paged;
    uint64_t seed;
} model;

/* What the live blocks could keep from being given back, at most. */
static size_t pinned_down(const model *m)
{
    size_t bytes = 0;
    for (const block *b = m->blocks; b < m->blocks + SLOTS; b++)
        if (b->ptr)
            bytes += dp_round_up((uintptr_t)b->ptr + b->usable, PAGE) -
                     dp_round_down((uintptr_t)b->ptr, PAGE);
    return bytes;
}

static void allocate(model *m, block *b)
{
    size_t size = 1 + random_below(&m->seed, 1u << (8 + random_below(&m->seed, 19)));
    size_t alignment = random_below(&m->seed, 8) ? 1 : 1u << random_below(&m->seed, 23);
    devpool_stream stream = m->streams[random_below(&m->seed, 4)];
    bool streamless = !random_below(&m->seed, 8);
    devpool_status status = devpool_pool_alloc_aligned(
        m->pool, size, alignment, streamless ? NO_STREAM : stream, (void **)&b->ptr);
    if (status != DEVPOOL_OK) {
        /* A wholly free page is always usable. */
        FAILS(status, OUT_OF_MEMORY, "limit");
        EXPECT(!b->ptr && m->limit);
        EXPECT(!m->paged || pinned_down(m) + size + alignment + 2 * PAGE > m->limit);
        return;
    }
    b->size = size;
    b->stream = stream;
    OK(devpool_pool_find(m->pool, b->ptr + random_below(&m->seed, size), NULL, &b->usable));
    EXPECT((uintptr_t)b->ptr % alignment == 0 && b->usable >= size);
    for (const block *other = m->blocks; other < m->blocks + SLOTS; other++)
        EXPECT(other == b || !other->ptr || other->ptr + other->usable <= b->ptr ||
               b->ptr + b->usable <= other->ptr);
    OK(work->fill(stream, b->ptr, b->usable, (uintptr_t)b));
    m->live += size;
    m->peak = dp_max(m->peak, m->live);
}

static void release(model *m, block *b)
{
    devpool_stream other = m->streams[random_below(&m->seed, 4)];
    uint64_t way = random_below(&m->seed, 16);
    if (way < 4) {
        wait_for(other, b->stream);
        if (way < 2)
            b->stream = other;
        else
            OK(devpool_pool_use(m->pool, b->ptr, other));
        OK(work->check(other, b->ptr, b->usable, (uintptr_t)b));
    }
    OK(work->check(b->stream, b->ptr, b->usable, (uintptr_t)b));
    OK(devpool_pool_free(m->pool, b->ptr, way == 4 ? NO_STREAM : b->stream));
    m->live -= b->size;
    b->ptr = NULL;
}

static void disturb(model *m)
{
    uint64_t way = random_below(&m->seed, 8);
    if (way == 0) {
        OK(devpool_pool_trim(m->pool, 0));
        EXPECT(!m->paged || !m->limit || stats_of(m->pool).reserved_bytes <= pinned_down(m));
    } else if (way == 1 && m->limit) {
        m->limit = (64 + random_below(&m->seed, 256)) * MIB;
        OK(devpool_limit_set(gpu, m->limit));
    } else {
        stall(m->streams[way % 4]);
    }
}

START_TEST(the_pool_agrees_with_the_model)
{
    static const devpool_pool_options options[] = {
        {.backing = DEVPOOL_BACKING_PAGES},    {.stream_waits = DEVPOOL_STREAM_WAITS_OFF},
        {.backing = DEVPOOL_BACKING_SEGMENTS}, {.policy = DEVPOOL_POLICY_PAGE},
        {.policy = DEVPOOL_POLICY_POWER2},     {.page_size = 8 * MIB}};
    const char *asked = getenv("TEST_SEED");
    static model m;
    size_t variant = (size_t)_i % COUNT(options);
    m = (model){.pool = new_pool(gpu, options[variant]),
                .streams = {NULL, new_stream(), new_stream(), new_stream()},
                .limit = (size_t)_i < COUNT(options) ? 0 : 200 * MIB,
                .paged = variant < 2,
                .seed = (uint64_t)_i + (asked ? 1000 * strtoull(asked, NULL, 10) : 0)};
    OK(devpool_limit_set(gpu, m.limit));
    OK(devpool_pool_bind_stream(m.pool, m.streams[1]));
    for (int step = 0; step < 4000; step++) {
        block *b = &m.blocks[random_below(&m.seed, SLOTS)];
        size_t before = stats_of(m.pool).reserved_bytes;
        if (!random_below(&m.seed, 32))
            disturb(&m);
        else if (b->ptr)
            release(&m, b);
        else
            allocate(&m, b);
        check_pool(m.pool);
        devpool_pool_stats s = stats_of(m.pool);
        EXPECT(s.live_bytes == m.live && s.peak_live_bytes == m.peak);
        EXPECT(!m.limit || s.reserved_bytes <= dp_max(m.limit, before));
        EXPECT(s.reserved_bytes == limit_of(gpu).held_bytes);
        EXPECT(s.reserved_bytes >= dp_sim_read(0).used_bytes);
    }
    for (block *b = m.blocks; b < m.blocks + SLOTS; b++)
        if (b->ptr)
            release(&m, b);
    if (m.limit && m.paged) /* all of it is usable again, as one block */
        OK(devpool_pool_free(m.pool, alloc(m.pool, dp_round_down(m.limit, PAGE), NULL), NULL));
    expect_no_faults();
    finish(m.pool, gpu);
    ck_assert_int_eq(dp_sim_read(0).objects, 3); /* the streams */
}

int main(void)
{
    const test_case cases[] = {{the_pool_agrees_with_the_model, SIM_ONLY, 18}};
    return run_tests("model", cases, COUNT(cases));
}
