/* The search's steps, and its restarts. */
#include "plan/search.h"
#include "core/lock.h"
#include "plan/sort.h"
#include <stdlib.h>
#include <string.h>

/* The most that the path, the trail or the items' own nogoods may each take. */
#define MAX_ARRAY_BYTES (256 * DP_MIB)
#define WORK_PER_CLOCK_READ 100000
/* The dead ends after which the shortest run starts afresh. */
#define SHORTEST_RUN 200
#define REORDER_ALL_EVERY 17
/* How much chance changes an item's rank. */
#define NOISE 0.06

typedef enum progress {
    GOING,
    TOO_LARGE,
    NO_MEMORY
} progress;

static progress grow(void *array, size_t *capacity, size_t wanted, size_t size)
{
    if (wanted <= *capacity)
        return GOING;
    if (wanted > MAX_ARRAY_BYTES / size)
        return TOO_LARGE;
    void *memory;
    memcpy(&memory, array, sizeof memory);
    wanted = dp_min(2 * wanted, MAX_ARRAY_BYTES / size);
    if (!(memory = reallocarray(memory, wanted, size)))
        return NO_MEMORY;
    memcpy(array, &memory, sizeof memory);
    *capacity = wanted;
    return GOING;
}

/* For one more step, whatever it does. */
static progress make_room(dp_plan_search *s)
{
    dp_bounds *own = &s->own_bounds;
    progress room = grow(&s->path, &s->path_capacity, s->depth + 1, sizeof *s->path);
    if (room == GOING)
        room = grow(&s->trail.at, &s->trail.capacity, s->trail.count + s->count, sizeof(dp_bound));
    if (room == GOING)
        room = grow(&own->at, &own->capacity, own->count + 2 * (size_t)s->count, sizeof(dp_bound));
    return room;
}

static dp_step step_for(const dp_plan_search *s, uint32_t item, bool places)
{
    return (dp_step){item, places, (uint32_t)s->trail.count, (uint32_t)s->own_bounds.count,
                     s->own_nogoods[item]};
}

static void raise_low(dp_plan_search *s, uint32_t item, size_t level)
{
    s->trail.at[s->trail.count++] = (dp_bound){s->lows[item], item};
    s->lows[item] = dp_align(level, s->items[item].alignment);
}

/* True if the step leads to a conflict. */
static bool take(dp_plan_search *s, dp_step step)
{
    const dp_item *item = &s->items[step.item];
    size_t level;
    s->path[s->depth++] = step;
    s->work += s->count;
    if (step.places) {
        level = s->lows[step.item] + item->size;
        s->placed[step.item] = true;
        for (uint32_t i = 0; i < s->count && s->items[i].first < item->end; i++)
            if (!s->placed[i] && s->items[i].end > item->first && s->lows[i] < level)
                raise_low(s, i, level);
    } else {
        uint32_t equal = step.item;
        level = dp_align(dp_lifted_low(s, step.item), item->alignment);
        do
            raise_low(s, equal, level);
        while (++equal < s->count && s->repeats[equal]);
    }
    return dp_find_conflict(s, step.trail, level);
}

/* Undoes the last step. With `explaining`, the conflict is made to hold without a lift. */
static dp_step undo(dp_plan_search *s, bool explaining)
{
    dp_step step = s->path[--s->depth];
    while (s->trail.count > step.trail) {
        dp_bound old = s->trail.at[--s->trail.count];
        s->lows[old.item] = old.least;
    }
    s->placed[step.item] = false;
    if (explaining && !step.places)
        dp_explain_lift(s, step.item);
    s->own_nogoods[step.item] = step.replaced;
    s->own_bounds.count = step.own_bounds;
    return step;
}

/* Goes back to the last placement that the conflict rests on. Gives the lift that takes its place,
 * or false if the conflict rests on none. The room made for the placement serves the lift. */
static bool go_back(dp_plan_search *s, dp_step *lift)
{
    while (s->depth) {
        *lift = undo(s, true);
        if (lift->places && dp_learn(s, lift->item)) {
            lift->places = false;
            return true;
        }
    }
    return false;
}

/* From 0 to 1 (SplitMix64). */
static double chance(uint64_t seed)
{
    uint64_t x = seed * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return (double)((x ^ x >> 31) >> 11) * 0x1p-53;
}

/* Long items first, or large areas, measured in sections or in time: no one order suits every
 * problem, so they take turns. */
static double rank_of(const dp_plan_search *s, uint32_t index, uint64_t order)
{
    const dp_item *item = &s->items[index];
    double length = order & 2 ? (double)item->duration : item->end - item->first;
    double bulk = order & 1 ? (double)item->size : 100 + dp_log2(item->size);
    return length * bulk * (1 + NOISE * chance(order << 32 | index));
}

static bool is_next_of_its_kind(const dp_plan_search *s, uint32_t item)
{
    return !s->placed[item] && (!s->repeats[item] || s->placed[item - 1]);
}

/* Placing long items cuts the rest into pieces that do not meet. Staying in one saves the others
 * from being undone with it. Gives the piece at or after the last blame, or else the last piece. */
static void find_piece(const dp_plan_search *s, uint32_t *from, uint32_t *to)
{
    uint32_t end = 0;
    for (*from = *to = 0; *to < s->count; ++*to) {
        const dp_item *item = &s->items[*to];
        if (s->placed[*to])
            continue;
        if (item->first >= end) {
            if (end > s->last_blamed)
                return;
            *from = *to;
        }
        end = dp_max(end, item->end);
    }
}

/* Lists in `group` the items with the lowest low, and those that only their alignment keeps from
 * it. Nothing fits beneath any of them, so an item's own nogood always lifts them. */
static uint32_t list_lowest(dp_plan_search *s)
{
    uint32_t count = 0, from, to;
    size_t level = SIZE_MAX, top = SIZE_MAX;
    find_piece(s, &from, &to);
    for (uint32_t i = from; s->aligned && i < to; i++)
        if (!s->placed[i]) {
            level = dp_min(level, s->lows[i]);
            top = dp_min(top, s->lows[i] + s->items[i].size);
        }
    for (uint32_t i = from; i < to; i++) {
        size_t low = s->lows[i];
        if ((low > level && !(s->aligned && low < top && low - level < s->items[i].alignment)) ||
            !is_next_of_its_kind(s, i))
            continue;
        count = low < level ? 0 : count;
        level = dp_min(level, low);
        s->group[count++] = i;
    }
    return count;
}

/* Of the lowest items, the best ranked in the section with the most blame. */
static uint32_t choose(dp_plan_search *s)
{
    const uint32_t *lowest = s->group;
    uint32_t count = list_lowest(s), section = 0, chosen = DP_NO_ITEM;
    double most = -1, best = -1;
    for (uint32_t i = 0, at = 0; i < count; i++)
        for (at = dp_max(at, s->items[lowest[i]].first); at < s->items[lowest[i]].end; at++)
            if (s->blame[at] > most) {
                most = s->blame[at];
                section = at;
            }
    for (uint32_t i = 0; i < count && s->items[lowest[i]].first <= section; i++) {
        if (s->items[lowest[i]].end <= section)
            continue;
        double rank = rank_of(s, lowest[i], s->orders[section]);
        if (rank > best) {
            best = rank;
            chosen = lowest[i];
        }
    }
    return chosen;
}

/* Only the sections around the last conflict get a new order. The others were not the trouble, and
 * with the nogoods their order soon leads them to where they were. */
static void reorder(dp_plan_search *s, uint64_t order, bool everywhere)
{
    uint32_t first = s->sections, end = 0;
    for (uint32_t i = 0; i < s->member_count; i++) {
        first = dp_min(first, s->items[s->members[i]].first);
        end = dp_max(end, s->items[s->members[i]].end);
    }
    size_t margin = dp_excess(end, first) / 2;
    for (uint32_t section = 0; section < s->sections; section++)
        if (everywhere || (first <= section + margin && section < end + margin))
            s->orders[section] = order;
}

static bool out_of_time(dp_plan_search *s, const dp_search_clock *clock)
{
    if (s->work < WORK_PER_CLOCK_READ)
        return false;
    s->work = 0;
    return dp_now_us() >= clock->deadline_us;
}

static devpool_status run(dp_plan_search *s, uint64_t dead_ends, dp_search_clock *clock,
                          dp_answer *answer)
{
    while (s->depth)
        undo(s, false);
    reorder(s, clock->restarts, !s->member_count || clock->restarts % REORDER_ALL_EVERY == 0);
    clock->restarts++;
    for (bool stuck = false; dead_ends; dead_ends -= stuck, clock->steps++) {
        progress room = make_room(s);
        if (room == NO_MEMORY)
            return dp_fail_metadata();
        *answer = DP_OUT_OF_TIME;
        if (room == TOO_LARGE || out_of_time(s, clock))
            return DEVPOOL_OK;
        dp_step step;
        *answer = stuck ? DP_NO_PLAN : DP_FOUND;
        if (stuck ? !go_back(s, &step) : (step.item = choose(s)) == DP_NO_ITEM)
            return DEVPOOL_OK;
        if (!stuck)
            step = step_for(s, step.item, !dp_own_nogood_applies(s, step.item));
        stuck = take(s, step);
    }
    *answer = DP_OUT_OF_STEPS;
    return DEVPOOL_OK;
}

/* 1, 1, 2, 1, 1, 2, 4, ... from index 1 (Luby, Sinclair and Zuckerman). Runs grow without bound, so
 * one of them ends the search. */
static uint64_t luby(uint64_t index)
{
    while (!dp_is_power2(index + 1))
        index -= ((uint64_t)1 << dp_log2(index)) - 1;
    return (index + 1) / 2;
}

static bool allocate(dp_plan_search *s, const dp_part *part)
{
    size_t count = s->count, sections = s->sections + 1;
    return (s->lows = calloc(count, sizeof *s->lows)) &&
           (s->ceilings = calloc(count, sizeof *s->ceilings)) &&
           (s->placed = calloc(count, sizeof *s->placed)) &&
           (s->repeats = calloc(count, sizeof *s->repeats)) &&
           (s->own_nogoods = calloc(count, sizeof *s->own_nogoods)) &&
           (s->orders = calloc(sections, sizeof *s->orders)) &&
           (s->roofs = dp_part_paddings(part)) && (s->loads = calloc(sections, sizeof *s->loads)) &&
           (s->blame = calloc(sections, sizeof *s->blame)) &&
           (s->members = calloc(count, sizeof *s->members)) &&
           (s->needs = calloc(count, sizeof *s->needs)) &&
           (s->sorted = calloc(2 * count, sizeof *s->sorted)) &&
           (s->group = calloc(count, sizeof *s->group)) &&
           (s->seen = calloc(count, sizeof *s->seen)) && dp_nogoods_create(&s->nogoods, s->count);
}

static void release(dp_plan_search *s)
{
    void *arrays[] = {s->lows,  s->ceilings, s->placed, s->repeats,  s->own_nogoods,  s->orders,
                      s->roofs, s->loads,    s->blame,  s->members,  s->needs,        s->sorted,
                      s->group, s->seen,     s->path,   s->trail.at, s->own_bounds.at};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        free(arrays[i]);
    dp_nogoods_destroy(&s->nogoods);
}

static void prepare(dp_plan_search *s, size_t capacity, size_t unit)
{
    s->roof = SIZE_MAX;
    for (uint32_t i = 0; i < s->count; i++) {
        s->ceilings[i] = (capacity + s->items[i].padding) / unit * unit;
        s->roof = dp_min(s->roof, s->ceilings[i]);
        s->repeats[i] = i && dp_items_equal(&s->items[i - 1], &s->items[i]);
        s->needs[i] = DP_NO_BOUND;
    }
    for (uint32_t section = 0; section < s->sections; section++)
        s->roofs[section] = (capacity + s->roofs[section]) / unit * unit;
}

devpool_status dp_search_part(dp_part *part, size_t capacity, uint64_t runs, dp_search_clock *clock,
                              dp_answer *answer)
{
    dp_plan_search s = {.items = part->items,
                        .count = part->count,
                        .sections = part->sections,
                        .aligned = part->aligned,
                        .next_blame = 1,
                        .work = WORK_PER_CLOCK_READ};
    devpool_status status = allocate(&s, part) ? DEVPOOL_OK : dp_fail_metadata();
    if (status == DEVPOOL_OK)
        prepare(&s, capacity, part->unit);
    *answer = DP_OUT_OF_STEPS;
    for (uint64_t index = 1; runs && status == DEVPOOL_OK && *answer == DP_OUT_OF_STEPS; index++) {
        uint64_t length = dp_min(luby(index), runs);
        runs -= length;
        status = run(&s, length * SHORTEST_RUN, clock, answer);
    }
    if (status == DEVPOOL_OK && *answer == DP_FOUND)
        dp_part_offer(part, s.lows);
    release(&s);
    return status;
}
