// The adapter's arena against a model that knows the owner of every unit.
#include "arena.h"
#include <check.h>
#include <random>

using devpool_torch::Arena;

namespace
{

constexpr size_t SEGMENT = 64, SEGMENTS = 6;

// Adjacent segments, which belong to two streams in turn.
void *stream_of(uintptr_t address)
{
    static char streams[2];
    return &streams[address / SEGMENT / 2 % 2];
}

struct Model {
    std::vector<bool> taken = std::vector<bool>(SEGMENT * (SEGMENTS + 1));

    bool is_free(uintptr_t start, size_t size) const
    {
        for (uintptr_t at = start; at < start + size; at++)
            if (at >= taken.size() || at < SEGMENT || taken[at] || at / SEGMENT != start / SEGMENT)
                return false;
        return true;
    }

    bool fits(size_t size, void *stream) const
    {
        for (uintptr_t start = SEGMENT; start < taken.size(); start++)
            if (stream_of(start) == stream && is_free(start, size))
                return true;
        return false;
    }

    void mark(uintptr_t start, size_t size, bool value)
    {
        std::fill_n(taken.begin() + static_cast<ptrdiff_t>(start), size, value);
    }
};

} // namespace

START_TEST(it_agrees_with_a_model)
{
    std::mt19937 random(_i);
    Arena arena;
    Model model;
    std::vector<std::pair<uintptr_t, size_t>> live;
    for (uintptr_t start = SEGMENT; start <= SEGMENT * SEGMENTS; start += SEGMENT)
        arena.add({start, SEGMENT, stream_of(start), false});

    for (int step = 0; step < 2000; step++) {
        size_t size = 1 + random() % 40;
        uintptr_t start = random() % (model.taken.size() + 8);
        if (unsigned action = random() % 3; action == 0) {
            void *stream = stream_of(start);
            start = arena.take(size, stream, false);
            ck_assert(model.fits(size, stream) == (start != 0));
            ck_assert(!start || (model.is_free(start, size) && stream_of(start) == stream));
        } else if (action == 1) {
            bool is_free = model.is_free(start, size);
            ck_assert(arena.take_at(start, size) == is_free);
            start = is_free ? start : 0;
        } else if (!live.empty()) {
            std::swap(live[random() % live.size()], live.back());
            arena.give(live.back().first);
            model.mark(live.back().first, live.back().second, false);
            live.pop_back();
            continue;
        } else {
            continue;
        }
        if (start) {
            model.mark(start, size, true);
            live.emplace_back(start, size);
        }
    }

    size_t empty = 0;
    for (uintptr_t start = SEGMENT; start <= SEGMENT * SEGMENTS; start += SEGMENT)
        empty += model.is_free(start, SEGMENT);
    ck_assert_uint_eq(arena.take_empty_segments().size(), empty);
    for (auto [start, size] : live)
        arena.give(start);
    ck_assert_uint_eq(arena.take_empty_segments().size(), SEGMENTS - empty);
    ck_assert_uint_eq(arena.take(1, stream_of(SEGMENT), false), 0);
}
END_TEST

int main()
{
    Suite *suite = suite_create("arena");
    TCase *cases = tcase_create("arena");
    tcase_set_timeout(cases, 120);
    tcase_add_loop_test(cases, it_agrees_with_a_model, 0, 4);
    suite_add_tcase(suite, cases);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
