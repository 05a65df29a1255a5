/* Finding the search's dead ends. At any level, the items of a section whose lows are at that level
 * or above must fit between it and the roof. */
#include "plan/search.h"
#include "plan/sort.h"
#include <string.h>

/* Recent conflicts count for more. */
#define BLAME_GROWTH 1.005
#define BLAME_MAX 1e100

static void begin_conflict(dp_plan_search *s, bool is_known)
{
    while (s->member_count)
        s->needs[s->members[--s->member_count]] = DP_NO_BOUND;
    s->is_known = is_known;
}

static void blame(dp_plan_search *s, uint32_t section)
{
    s->last_blamed = section;
    s->blame[section] += s->next_blame;
    s->next_blame *= BLAME_GROWTH;
    if (s->next_blame < BLAME_MAX)
        return;
    for (uint32_t i = 0; i < s->sections; i++)
        s->blame[i] = s->blame[i] > 1 ? s->blame[i] / BLAME_MAX : 0;
    s->next_blame /= BLAME_MAX;
}

/* The bound is the lowest at which these items still do not fit, so that it serves most often. */
static bool overflow_at(dp_plan_search *s, uint32_t section, size_t level)
{
    size_t load = 0;
    begin_conflict(s, false);
    for (uint32_t i = 0; i < s->count && s->items[i].first <= section; i++)
        if (!s->placed[i] && section < s->items[i].end && s->lows[i] >= level) {
            dp_conflict_add(s, i, 0);
            load += s->items[i].size;
        }
    for (uint32_t i = 0; i < s->member_count; i++)
        s->needs[s->members[i]] = dp_excess(s->roofs[section] + 1, load);
    blame(s, section);
    return true;
}

/* The section that overflows by most, or DP_NO_ITEM. */
static uint32_t worst_section(const dp_plan_search *s, uint32_t first, uint32_t end, size_t level)
{
    uint32_t worst = DP_NO_ITEM;
    size_t most = 0;
    for (uint32_t section = first; section < end; section++) {
        size_t over = dp_excess(level + s->loads[section], s->roofs[section]);
        if (over > most && s->loads[section]) {
            most = over;
            worst = section;
        }
    }
    return worst;
}

/* Only the sections from `first` to `end`, and the levels above `was` up to `level`, have changed.
 */
static bool find_overflow(dp_plan_search *s, uint32_t first, uint32_t end, size_t was, size_t level)
{
    size_t *loads = s->loads, between = 0;
    memset(loads + first, 0, (end - first + 1) * sizeof *loads);
    for (uint32_t i = 0; i < s->count && s->items[i].first < end; i++) {
        const dp_item *item = &s->items[i];
        if (s->placed[i] || item->end <= first || s->lows[i] <= was)
            continue;
        if (s->lows[i] < level) {
            s->sorted[between++] = (dp_keyed){level - s->lows[i], i};
        } else {
            loads[dp_max(item->first, first)] += item->size;
            loads[dp_min(item->end, end)] -= item->size;
        }
    }
    for (uint32_t section = first + 1; section < end; section++)
        loads[section] += loads[section - 1];
    uint32_t worst = worst_section(s, first, end, level);
    if (worst != DP_NO_ITEM)
        return overflow_at(s, worst, level);

    /* The lower levels only find dead ends sooner, so a huge step may leave some out. */
    dp_sort_keyed(s->sorted, between);
    size_t allowed = 64 * (size_t)s->count, spent = 0;
    for (size_t i = 0; i < between && spent < allowed; i++) {
        const dp_item *item = &s->items[s->sorted[i].index];
        uint32_t from = dp_max(item->first, first), to = dp_min(item->end, end);
        size_t low = s->lows[s->sorted[i].index], size = item->size;
        bool overflows = false;
        for (uint32_t section = from; section < to; section++)
            overflows |= low + (loads[section] += size) > s->roofs[section];
        if (overflows)
            return overflow_at(s, worst_section(s, from, to, low), low);
        spent += to - from;
    }
    s->work += spent;
    return false;
}

bool dp_find_conflict(dp_plan_search *s, size_t mark, size_t level)
{
    uint32_t first = s->sections, end = 0;
    size_t was = level, count;
    const dp_bound *raised = s->trail.at + mark, *last = s->trail.at + s->trail.count;
    for (const dp_bound *old = raised; old < last; old++) {
        const dp_bound *nogood = dp_nogoods_check(&s->nogoods, s->lows, old->item, &count);
        if (nogood) {
            begin_conflict(s, true);
            for (size_t i = 0; i < count; i++)
                dp_conflict_add(s, nogood[i].item, nogood[i].least);
            return true;
        }
        first = dp_min(first, s->items[old->item].first);
        end = dp_max(end, s->items[old->item].end);
        was = dp_min(was, old->least);
    }
    if (first < end && find_overflow(s, first, end, was, level))
        return true;
    for (const dp_bound *old = raised; old < last; old++) {
        const dp_item *item = &s->items[old->item];
        if (s->lows[old->item] + item->size > s->ceilings[old->item]) {
            begin_conflict(s, false);
            dp_conflict_add(s, old->item, dp_excess(s->ceilings[old->item] + 1, item->size));
            blame(s, item->first);
            return true;
        }
    }
    return false;
}
