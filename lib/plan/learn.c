/* Reasoning back from a conflict. Each rule here turns a set of items that cannot be planned by
 * themselves into another, and assumes nothing about the items outside it. That is why a nogood
 * holds anywhere in the search. */
#include "plan/search.h"

/* The lowest number that, as a bound on the item's offset, says the same as `least`. */
static size_t weakest(const dp_item *item, size_t least)
{
    return dp_excess(dp_align(least, item->alignment) + 1, item->alignment);
}

/* Equal items lie in order, so what is beneath one of them has this one beneath it too. */
static uint32_t lowest_unplaced_equal(const dp_plan_search *s, uint32_t item)
{
    while (s->repeats[item] && !s->placed[item - 1])
        item--;
    return item;
}

/* If the item meets all of the conflict, any plan of them could have it at the bottom, with those
 * that were beneath it moved up. That was just tried. */
static bool could_go_first(const dp_plan_search *s, uint32_t item)
{
    if (s->aligned || s->ceilings[item] != s->roof)
        return false;
    for (uint32_t i = 0; i < s->member_count; i++) {
        uint32_t member = s->members[i];
        if (s->placed[member] || member == item ||
            !dp_items_meet(&s->items[member], &s->items[item]))
            return false;
    }
    return true;
}

static void store_nogood(dp_plan_search *s, uint32_t raised)
{
    dp_bound *bounds = s->own_bounds.at + s->own_bounds.count;
    size_t count = 1;
    bounds[0] = (dp_bound){s->needs[raised], raised};
    for (uint32_t i = 0; i < s->member_count; i++)
        if (s->members[i] != raised)
            bounds[count++] = (dp_bound){s->needs[s->members[i]], s->members[i]};
    dp_nogoods_add(&s->nogoods, bounds, count);
}

static void write_own_nogood(dp_plan_search *s, uint32_t item, size_t least)
{
    dp_bounds *all = &s->own_bounds;
    dp_own_nogood nogood = {
        .least = least, .start = (uint32_t)all->count, .given = s->member_count};
    for (uint32_t i = 0; i < s->member_count; i++) {
        uint32_t member = s->members[i];
        if (s->needs[member] <= s->lows[member])
            continue;
        uint32_t under = lowest_unplaced_equal(s, member);
        if (under != item)
            all->at[all->count++] = (dp_bound){0, under};
    }
    nogood.unders = (uint32_t)all->count - nogood.start;
    for (uint32_t i = 0; i < s->member_count; i++) {
        uint32_t member = s->members[i];
        all->at[all->count++] =
            (dp_bound){s->needs[member] <= s->lows[member] ? s->needs[member] : 0, member};
    }
    s->own_nogoods[item] = nogood;
}

bool dp_learn(dp_plan_search *s, uint32_t item)
{
    uint32_t raised = DP_NO_ITEM;
    size_t size = s->items[item].size, top = 0;
    for (uint32_t i = 0; i < s->member_count; i++) {
        uint32_t member = s->members[i];
        if (s->needs[member] > s->lows[member]) {
            raised = member;
            top = dp_max(top, weakest(&s->items[member], s->needs[member]));
        }
    }
    s->work += s->member_count;
    if (raised == DP_NO_ITEM)
        return false;
    if (!s->is_known)
        store_nogood(s, raised);
    s->is_known = false;
    if (!could_go_first(s, item)) {
        write_own_nogood(s, item, dp_excess(top, size));
        return true;
    }
    for (uint32_t i = 0; i < s->member_count; i++) {
        size_t *need = &s->needs[s->members[i]];
        if (*need > s->lows[s->members[i]])
            *need = dp_excess(*need, size);
    }
    dp_conflict_add(s, item, dp_excess(top, size));
    return false;
}

bool dp_own_nogood_applies(const dp_plan_search *s, uint32_t item)
{
    const dp_own_nogood *nogood = &s->own_nogoods[item];
    for (uint32_t i = 0; i < nogood->unders; i++)
        if (s->placed[s->own_bounds.at[nogood->start + i].item])
            return false;
    return nogood->given > 0;
}

/* Lists the item in `group`, and with `follow` also the unders that are as low and have nogoods of
 * their own. Some under from outside the group must be beneath them all: without this, they would
 * lift each other in small steps. Those unders are listed from the end of `group` down. */
typedef struct support {
    uint32_t inside, outside;
    size_t top; /* the lowest that an outside under can have */
} support;

static support find_support(dp_plan_search *s, uint32_t item, bool follow)
{
    support found = {.inside = 1, .top = s->ceilings[item]};
    s->group[0] = item;
    s->seen[item] = true;
    for (uint32_t next = 0; next < found.inside; next++) {
        const dp_own_nogood *nogood = &s->own_nogoods[s->group[next]];
        s->work += nogood->given;
        for (uint32_t i = 0; i < nogood->unders; i++) {
            uint32_t under = s->own_bounds.at[nogood->start + i].item;
            if (s->seen[under])
                continue;
            s->seen[under] = true;
            if (follow && s->lows[under] < s->lows[item] + s->items[under].alignment &&
                dp_own_nogood_applies(s, under)) {
                s->group[found.inside++] = under;
            } else {
                s->group[s->count - ++found.outside] = under;
                found.top = dp_min(found.top, s->lows[under] + s->items[under].size);
            }
        }
    }
    for (uint32_t i = 0; i < found.inside; i++)
        s->seen[s->group[i]] = false;
    for (uint32_t i = 1; i <= found.outside; i++)
        s->seen[s->group[s->count - i]] = false;
    return found;
}

size_t dp_lifted_low(dp_plan_search *s, uint32_t item)
{
    return dp_max(find_support(s, item, false).top, find_support(s, item, true).top);
}

void dp_explain_lift(dp_plan_search *s, uint32_t item)
{
    size_t need = 0;
    uint32_t equal = item;
    do {
        if (s->needs[equal] != DP_NO_BOUND && s->needs[equal] > s->lows[equal]) {
            need = dp_max(need, weakest(&s->items[item], s->needs[equal]));
            s->needs[equal] = 0;
        }
    } while (++equal < s->count && s->repeats[equal]);
    if (!need)
        return;
    s->is_known = false;
    support found = find_support(s, item, false);
    if (found.top < need)
        found = find_support(s, item, true);
    for (uint32_t i = 0; i < found.inside; i++) {
        const dp_own_nogood *nogood = &s->own_nogoods[s->group[i]];
        const dp_bound *given = s->own_bounds.at + nogood->start + nogood->unders;
        dp_conflict_add(s, s->group[i], nogood->least);
        for (uint32_t j = 0; j < nogood->given; j++)
            dp_conflict_add(s, given[j].item, given[j].least);
    }
    for (uint32_t i = 1; i <= found.outside; i++) {
        uint32_t under = s->group[s->count - i];
        dp_conflict_add(s, under, dp_excess(need, s->items[under].size));
    }
}
