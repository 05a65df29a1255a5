/* The planner and the checker, against brute force and against problems whose answer is known.
 * TEST_ROUNDS multiplies the number of random problems. */
#include "plan/search.h"
#include "support.h"
#include <devpool/plan.h>
#include <string.h>

#define MOST 600
#define FOREVER UINT64_MAX

typedef struct problem {
    devpool_plan_buffer buffers[MOST];
    size_t offsets[MOST];
    size_t count;
} problem;

static unsigned rounds(unsigned usual)
{
    const char *factor = getenv("TEST_ROUNDS");
    return usual * (factor ? (unsigned)strtoul(factor, NULL, 10) : 1);
}

static bool meet(const devpool_plan_buffer *a, const devpool_plan_buffer *b)
{
    return a->size && b->size && a->lower < a->upper && b->lower < b->upper &&
           a->lower < b->upper && b->lower < a->upper;
}

static bool collide(const problem *p, size_t i, size_t j)
{
    return meet(&p->buffers[i], &p->buffers[j]) &&
           p->offsets[i] < p->offsets[j] + p->buffers[j].size &&
           p->offsets[j] < p->offsets[i] + p->buffers[i].size;
}

/* Every plan is checked, and its height too. */
static devpool_plan_result solve_all(const devpool_plan_buffer *buffers, size_t count,
                                     size_t *offsets, size_t capacity, uint64_t time_limit_ms)
{
    devpool_plan_options options = {sizeof options, capacity, time_limit_ms};
    devpool_plan_result result = {.struct_size = sizeof result};
    devpool_plan_verdict verdict = {.struct_size = sizeof verdict};
    OK(devpool_plan_solve(buffers, count, &options, offsets, &result));
    OK(devpool_plan_check(buffers, count, offsets, 0, &verdict));
    EXPECT(verdict.fault == DEVPOOL_PLAN_VALID && verdict.height == result.height);
    EXPECT(result.lower_bound <= result.height && result.height <= result.heuristic_height);
    return result;
}

static devpool_plan_result solve(problem *p, size_t capacity, uint64_t time_limit_ms)
{
    return solve_all(p->buffers, p->count, p->offsets, capacity, time_limit_ms);
}

/* Tries every offset for every buffer. */
static bool brute_force_fits(problem *p, size_t next, size_t capacity)
{
    if (next == p->count)
        return true;
    const devpool_plan_buffer *buffer = &p->buffers[next];
    if (!meet(buffer, buffer))
        return brute_force_fits(p, next + 1, capacity);
    for (size_t offset = 0; offset + buffer->size <= capacity;
         offset += dp_max(buffer->alignment, 1)) {
        size_t other = 0;
        p->offsets[next] = offset;
        while (other < next && !collide(p, next, other))
            other++;
        if (other == next && brute_force_fits(p, next + 1, capacity))
            return true;
    }
    return false;
}

/* Asks the search by itself, since the heuristic solves most small problems before it. */
static dp_answer search(const problem *p, size_t capacity)
{
    dp_problem prepared;
    dp_search_clock clock = {.deadline_us = FOREVER, .restarts = capacity};
    OK(dp_problem_create(p->buffers, p->count, &prepared));
    dp_answer answer = prepared.lower_bound <= capacity ? DP_FOUND : DP_NO_PLAN;
    for (size_t i = 0; i < prepared.part_count && answer == DP_FOUND; i++) {
        dp_part *part = &prepared.parts[i];
        OK(dp_search_part(part, capacity - part->base, 64, &clock, &answer));
        EXPECT(answer != DP_FOUND || part->base + part->height <= capacity);
    }
    dp_problem_destroy(&prepared);
    return answer;
}

typedef enum alignments {
    NO_ALIGNMENT,
    ONE_ALIGNMENT,
    POWERS_OF_TWO,
    ANY_ALIGNMENTS,
    ALIGNMENT_KINDS
} alignments;

static size_t random_alignment(alignments kind, uint64_t *seed)
{
    return kind == ANY_ALIGNMENTS  ? random_below(seed, 6)
           : kind == POWERS_OF_TWO ? (size_t)2 << random_below(seed, 2)
                                   : (size_t)kind * 3;
}

/* Adds buffers while they fit under a load, since only full problems are hard. */
static void make_small(problem *p, alignments kind, uint64_t *seed)
{
    size_t loads[8] = {0}, most = 4 + random_below(seed, 8), count = 1 + random_below(seed, 10);
    p->count = 0;
    for (int tries = 0; tries < 200 && p->count < count; tries++) {
        size_t lower = random_below(seed, 7), upper = dp_min(lower + random_below(seed, 5), 7);
        devpool_plan_buffer buffer = {(int64_t)lower, (int64_t)upper, random_below(seed, 6),
                                      random_alignment(kind, seed)};
        if (p->count && !random_below(seed, 6))
            buffer = p->buffers[p->count - 1];
        size_t weight = dp_max(buffer.size, buffer.alignment);
        bool fits = meet(&buffer, &buffer) || !random_below(seed, 20);
        for (int64_t t = buffer.lower; t < buffer.upper; t++)
            fits &= loads[t] + weight <= most + kind;
        for (int64_t t = buffer.lower; fits && t < buffer.upper; t++)
            loads[t] += weight;
        if (fits)
            p->buffers[p->count++] = buffer;
    }
}

/* Gives whether the lowest plan is above the simple bound. */
static bool compare_with_brute_force(problem *p)
{
    devpool_plan_result quick = solve(p, 0, 0), best = solve(p, 0, FOREVER);
    size_t lowest = best.height;
    EXPECT(best.outcome == DEVPOOL_PLAN_OPTIMAL && best.lower_bound == lowest);
    EXPECT((quick.outcome == DEVPOOL_PLAN_OPTIMAL) == (quick.height == quick.lower_bound));
    EXPECT(search(p, lowest) == DP_FOUND && search(p, lowest + 1) == DP_FOUND);
    if (lowest < 2)
        return false;
    EXPECT(!brute_force_fits(p, 0, lowest - 1) && search(p, lowest - 1) == DP_NO_PLAN);
    EXPECT(solve(p, lowest, FOREVER).height == lowest);
    EXPECT(solve(p, lowest - 1, FOREVER).outcome == DEVPOOL_PLAN_IMPOSSIBLE);
    return lowest > quick.lower_bound;
}

START_TEST(the_search_agrees_with_brute_force)
{
    static problem p;
    uint64_t seed = 1 + (uint64_t)_i;
    unsigned proofs = 0;
    for (unsigned round = rounds(3000); round; round--) {
        make_small(&p, (alignments)_i, &seed);
        proofs += compare_with_brute_force(&p);
    }
    EXPECT(proofs > 0 || _i == NO_ALIGNMENT);
}
END_TEST

/* Never more than 4 bytes are alive, and yet no plan has fewer than 5. */
static const devpool_plan_buffer knot[] = {{0, 1, 2, 0}, {0, 2, 2, 0}, {1, 3, 1, 0}, {1, 4, 1, 0},
                                           {2, 4, 1, 0}, {2, 3, 1, 0}, {3, 5, 2, 0}, {4, 5, 2, 0}};

/* Without alignments, random problems hardly ever need more than their load. Those near this one
 * often do. */
START_TEST(problems_that_need_more_than_their_load_are_proved_to)
{
    static problem p;
    uint64_t seed = 5;
    unsigned proofs = 0;
    for (unsigned round = rounds(1000); round; round--) {
        size_t scale = 1 + random_below(&seed, 2);
        p.count = COUNT(knot);
        for (size_t i = 0; i < p.count; i++) {
            p.buffers[i] = knot[i];
            p.buffers[i].size = knot[i].size * scale - (scale > 1 && !random_below(&seed, 8));
        }
        for (size_t more = random_below(&seed, 4); more; more--) {
            int64_t lower = (int64_t)random_below(&seed, 4) - 1;
            p.buffers[p.count++] =
                (devpool_plan_buffer){lower, lower + 1 + (int64_t)random_below(&seed, 6), 1, 0};
        }
        proofs += compare_with_brute_force(&p);
    }
    EXPECT(proofs > 100);
}
END_TEST

/* Stacks buffers on the lowest stretch until a box is full, and leaves a few out. So the lowest
 * plan is known to be no higher than the box, and hardly any is as low. */
static void make_packed(problem *p, size_t times, size_t height, alignments kind, uint64_t *seed)
{
    size_t tops[32] = {0};
    for (p->count = 0; p->count < MOST;) {
        size_t first = 0, end;
        for (size_t t = 1; t < times; t++)
            first = tops[t] < tops[first] ? t : first;
        size_t offset = tops[first], alignment = random_alignment(kind, seed);
        if (offset == height)
            return;
        for (end = first + 1; end < times && tops[end] == offset && random_below(seed, 4);)
            end++;
        size_t size = dp_min(1 + random_below(seed, height / 3), height - offset);
        if (first && tops[first - 1] > offset && random_below(seed, 2))
            size = tops[first - 1] - offset;
        for (size_t t = first; t < end; t++)
            tops[t] += size;
        if (random_below(seed, 12))
            p->buffers[p->count++] =
                (devpool_plan_buffer){(int64_t)first, (int64_t)end, size,
                                      alignment && offset % alignment ? 1 : alignment};
    }
}

START_TEST(a_plan_that_is_known_to_exist_is_found)
{
    static problem p;
    uint64_t seed = 11 + (uint64_t)_i;
    unsigned searched = 0, given_up = 0;
    for (unsigned round = rounds(200); round; round--) {
        size_t height = round % 2 ? 18 : 1000000;
        make_packed(&p, 8 + random_below(&seed, 16), height, (alignments)_i, &seed);
        dp_answer answer = search(&p, height);
        EXPECT(answer == DP_FOUND || answer == DP_OUT_OF_STEPS);
        given_up += answer != DP_FOUND;
        if (answer == DP_FOUND && height < 100) {
            devpool_plan_result result = solve(&p, height, FOREVER);
            EXPECT(result.height <= height && result.outcome <= DEVPOOL_PLAN_FITS);
            searched += result.search_steps > 0;
        }
    }
    EXPECT(searched > 5 && given_up < rounds(10));
}
END_TEST

START_TEST(the_checker_agrees_with_comparing_every_pair)
{
    static problem p;
    uint64_t seed = 21;
    unsigned faults[4] = {0};
    for (unsigned round = rounds(4000); round; round--) {
        make_packed(&p, 8, 16, round % 2 ? ANY_ALIGNMENTS : NO_ALIGNMENT, &seed);
        size_t capacity = solve(&p, 0, 0).height + 2, moved = random_below(&seed, p.count);
        const devpool_plan_buffer *buffer = &p.buffers[moved];
        p.offsets[moved] = random_below(&seed, capacity);
        devpool_plan_fault wanted = DEVPOOL_PLAN_VALID;
        for (size_t i = 0; i < p.count; i++)
            wanted = i != moved && collide(&p, i, moved) ? DEVPOOL_PLAN_OVERLAP : wanted;
        if (p.offsets[moved] + buffer->size > capacity)
            wanted = DEVPOOL_PLAN_TOO_HIGH;
        if (buffer->alignment && p.offsets[moved] % buffer->alignment)
            wanted = DEVPOOL_PLAN_MISALIGNED;
        devpool_plan_verdict verdict = {.struct_size = sizeof verdict};
        OK(devpool_plan_check(p.buffers, p.count, p.offsets, capacity, &verdict));
        EXPECT(verdict.fault == wanted);
        if (wanted == DEVPOOL_PLAN_OVERLAP)
            EXPECT(verdict.buffer != verdict.other && collide(&p, verdict.buffer, verdict.other));
        else if (wanted)
            EXPECT(verdict.buffer == moved);
        faults[wanted]++;
    }
    for (size_t i = 0; i < COUNT(faults); i++)
        EXPECT(faults[i] > 20);
}
END_TEST

START_TEST(the_checker_names_a_fault_when_it_has_no_verdict)
{
    const devpool_plan_buffer buffers[] = {{0, 2, 8, 4}, {1, 3, 8, 0}, {2, 4, 8, 0}};
    OK(devpool_plan_check(buffers, 3, (size_t[]){0, 8, 0}, 16, NULL));
    FAILS(devpool_plan_check(buffers, 3, (size_t[]){0, 7, 15}, 0, NULL), INVALID, "0 and 1");
    FAILS(devpool_plan_check(buffers, 3, (size_t[]){9, 0, 8}, 0, NULL), INVALID, "0 is misaligned");
    FAILS(devpool_plan_check(buffers, 3, (size_t[]){0, 8, 0}, 15, NULL), INVALID, "1 ends past");
    FAILS(devpool_plan_check(buffers, 3, (size_t[]){0, 8, SIZE_MAX - 3}, 0, NULL), INVALID,
          "2 ends past");
}
END_TEST

START_TEST(each_outcome_is_reported)
{
    size_t offsets[COUNT(knot)];
    devpool_plan_result result = solve_all(knot, COUNT(knot), offsets, 0, 0);
    EXPECT(result.outcome == DEVPOOL_PLAN_TIMED_OUT && result.lower_bound == 4);
    EXPECT(solve_all(knot, COUNT(knot), offsets, 4, 0).outcome == DEVPOOL_PLAN_TIMED_OUT);
    EXPECT(solve_all(knot, COUNT(knot), offsets, 3, 0).outcome == DEVPOOL_PLAN_IMPOSSIBLE);
    EXPECT(solve_all(knot, COUNT(knot), offsets, SIZE_MAX, FOREVER).outcome == DEVPOOL_PLAN_FITS);
    result = solve_all(knot, COUNT(knot), offsets, 4, FOREVER);
    EXPECT(result.outcome == DEVPOOL_PLAN_IMPOSSIBLE && result.lower_bound == 5);
    result = solve_all(knot, COUNT(knot), offsets, 0, FOREVER);
    EXPECT(result.outcome == DEVPOOL_PLAN_OPTIMAL && result.height == 5);
    EXPECT(solve_all(NULL, 0, NULL, 0, FOREVER).outcome == DEVPOOL_PLAN_OPTIMAL);
}
END_TEST

START_TEST(extreme_values_are_planned)
{
    static problem p = {.count = COUNT(knot)};
    size_t scale = DEVPOOL_PLAN_MAX_BYTES / 12;
    const int64_t times[] = {INT64_MIN, -1, 0, 1, INT64_MAX - 1, INT64_MAX};
    for (size_t i = 0; i < p.count; i++)
        p.buffers[i] = (devpool_plan_buffer){times[knot[i].lower], times[knot[i].upper],
                                             knot[i].size * scale - (i == 0), 0};
    devpool_plan_result result = solve(&p, 0, FOREVER);
    EXPECT(result.outcome == DEVPOOL_PLAN_OPTIMAL && result.height > 4 * scale);

    const size_t huge = DEVPOOL_PLAN_MAX_BYTES / 4;
    p = (problem){{{0, 1, 1, huge}, {0, 1, 2, huge}, {0, 1, 3, huge - 1}}, .count = 3};
    EXPECT(solve(&p, 0, FOREVER).height == 2 * huge + 1);
}
END_TEST

START_TEST(bad_problems_are_refused_and_nothing_is_written)
{
    size_t offsets[2] = {7, 7}, half = DEVPOOL_PLAN_MAX_BYTES / 2;
    devpool_plan_result result = {.struct_size = sizeof result}, unsized = {0};
    const struct {
        devpool_plan_buffer second;
        const char *words;
    } bad[] = {{{5, 4, 1, 0}, "buffer 1's lifetime is reversed"},
               {{0, 1, SIZE_MAX, 0}, "overflow at buffer 1"},
               {{0, 1, 1, SIZE_MAX}, "overflow at buffer 1"},
               {{0, 1, half + 1, 0}, "overflow at buffer 1"}};
    for (size_t i = 0; i < COUNT(bad); i++) {
        devpool_plan_buffer buffers[] = {{0, 1, half, 0}, bad[i].second};
        FAILS(devpool_plan_solve(buffers, 2, NULL, offsets, &result), INVALID, bad[i].words);
    }
    FAILS(devpool_plan_check(&bad[0].second, 1, offsets, 0, NULL), INVALID, "reversed");
    FAILS(devpool_plan_solve(knot, SIZE_MAX, NULL, offsets, &result), INVALID, "more than");
    FAILS(devpool_plan_solve(NULL, 2, NULL, offsets, &result), INVALID, "buffers is NULL");
    FAILS(devpool_plan_solve(knot, 2, NULL, offsets, NULL), INVALID, "result is NULL");
    FAILS(devpool_plan_solve(knot, 2, NULL, offsets, &unsized), INVALID, "struct_size");
    EXPECT(offsets[0] == 7 && offsets[1] == 7 && result.height == 0);
}
END_TEST

/* Too large to search to the end: the limit stops it with a valid plan. */
START_TEST(large_problems_get_a_close_plan_in_limited_time)
{
    static devpool_plan_buffer buffers[20000];
    static size_t offsets[COUNT(buffers)], again[COUNT(buffers)];
    uint64_t seed = 31;
    for (size_t i = 0; i < COUNT(buffers); i++) {
        int64_t lower = (int64_t)random_below(&seed, COUNT(buffers));
        buffers[i] =
            (devpool_plan_buffer){lower, lower + 1 + (int64_t)random_below(&seed, 600 << 5 * _i),
                                  1 + random_below(&seed, MIB), 256};
    }
    devpool_plan_result result = solve_all(buffers, COUNT(buffers), offsets, 0, 0);
    EXPECT(result.height < result.lower_bound / 100 * 115);
    solve_all(buffers, COUNT(buffers), again, 0, 0);
    EXPECT(memcmp(offsets, again, sizeof again) == 0);
    EXPECT(solve_all(buffers, COUNT(buffers), offsets, 0, 50).outcome == DEVPOOL_PLAN_TIMED_OUT);
}
END_TEST

/* Linked with --wrap. NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*) */
void *__real_calloc(size_t count, size_t size);
void *__real_reallocarray(void *old, size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_reallocarray(void *old, size_t count, size_t size);

static long until_failure; /* fails the allocation that takes it to 0 */

void *__wrap_calloc(size_t count, size_t size)
{
    return --until_failure ? __real_calloc(count, size) : NULL;
}

void *__wrap_reallocarray(void *old, size_t count, size_t size)
{
    return --until_failure ? __real_reallocarray(old, count, size) : NULL;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*) */

START_TEST(every_allocation_may_fail)
{
    devpool_plan_options options = {.struct_size = sizeof options, .time_limit_ms = FOREVER};
    devpool_plan_result result = {.struct_size = sizeof result};
    size_t offsets[COUNT(knot)];
    devpool_status status = DEVPOOL_ERROR_OUT_OF_MEMORY;
    long turn = 0;
    while (status == DEVPOOL_ERROR_OUT_OF_MEMORY) {
        until_failure = ++turn;
        status = devpool_plan_solve(knot, COUNT(knot), &options, offsets, &result);
        if (status == DEVPOOL_OK)
            status = devpool_plan_check(knot, COUNT(knot), offsets, 5, NULL);
    }
    bool none_failed = until_failure > 0;
    until_failure = 0;
    EXPECT(status == DEVPOOL_OK && none_failed && turn > 50);
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {the_search_agrees_with_brute_force, SIM_ONLY, ALIGNMENT_KINDS},
        {problems_that_need_more_than_their_load_are_proved_to, SIM_ONLY, 0},
        {a_plan_that_is_known_to_exist_is_found, SIM_ONLY, ALIGNMENT_KINDS},
        {the_checker_agrees_with_comparing_every_pair, SIM_ONLY, 0},
        {the_checker_names_a_fault_when_it_has_no_verdict, SIM_ONLY, 0},
        {each_outcome_is_reported, SIM_ONLY, 0},
        {extreme_values_are_planned, SIM_ONLY, 0},
        {bad_problems_are_refused_and_nothing_is_written, SIM_ONLY, 0},
        {large_problems_get_a_close_plan_in_limited_time, SIM_ONLY, 2},
        {every_allocation_may_fail, SIM_ONLY, 0},
    };
    return run_tests("planner", cases, COUNT(cases));
}
