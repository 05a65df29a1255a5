#include "swap/choice.h"

/* How long a choice waits for all members to say when they were last active. */
#define HEARING_US 20000

#define EACH_OTHER(other, s) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                      \
    for (const dp_neighbour *other = (s)->others; (other) < (s)->others + (s)->other_count;        \
         (other)++)

struct dp_holding dp_holding_at(const dp_note *note, uint64_t gpu, uint64_t group)
{
    bool is_member = !group;
    for (size_t i = 0; i < DP_SWAP_GROUPS; i++)
        is_member |= note->groups[i] == group;
    for (size_t i = 0; i < DP_SWAP_GPUS && is_member; i++)
        if (note->holdings[i].gpu == gpu)
            return note->holdings[i];
    return (struct dp_holding){0};
}

static bool comes_before(const dp_note *a, const dp_note *b)
{
    if ((a->state == DP_ENTERING) != (b->state == DP_ENTERING))
        return a->state == DP_ENTERING;
    return a->want.rank != b->want.rank ? a->want.rank < b->want.rank : a->id < b->id;
}

static bool competes(const dp_note *a, const dp_note *b)
{
    return a->want.gpu == b->want.gpu && (dp_holding_at(a, b->want.gpu, b->want.group).gpu ||
                                          dp_holding_at(b, a->want.gpu, a->want.group).gpu);
}

/* So only one member enters at a time, and two that wake together never each take half. */
const dp_neighbour *dp_member_ahead(const dp_situation *s)
{
    const dp_neighbour *first = NULL;
    EACH_OTHER (other, s) {
        const dp_note *note = &other->note;
        if (note->want.since_us && !note->want.is_blocked && !dp_is_silent(other, s->now_us) &&
            competes(note, s->own) && comes_before(note, first ? &first->note : s->own))
            first = other;
    }
    return first;
}

static const dp_refusal *refusal_of(const dp_situation *s, const dp_neighbour *other)
{
    for (const dp_refusal *r = s->refusals; r < s->refusals + s->refusal_count; r++)
        if (r->id == other->note.id && r->until_us > s->now_us)
            return r;
    return NULL;
}

/* Why a member's movable memory cannot be had at once. */
static dp_obstacle obstacle_of(const dp_situation *s, const dp_neighbour *other)
{
    const dp_note *note = &other->note;
    const dp_refusal *refusal = refusal_of(s, other);
    if (dp_is_silent(other, s->now_us))
        return s->now_us > note->posted_us + DP_SILENCE_US ? DP_STOPPED : DP_TURN;
    if (refusal && !refusal->deserves_patience)
        return refusal->obstacle;
    bool has_heard = note->posted_us >= s->own->want.since_us;
    return !has_heard || note->turn_end_us > s->now_us || note->state == DP_LEAVING ||
                   note->state == DP_ENTERING
               ? DP_TURN
               : DP_NO_OBSTACLE;
}

/* One that has not failed yet; then the one that has been idle longest. */
static bool gives_before(const dp_situation *s, const dp_neighbour *a, const dp_neighbour *b)
{
    bool a_failed = refusal_of(s, a), b_failed = refusal_of(s, b);
    return a_failed != b_failed ? b_failed : a->note.active_us < b->note.active_us;
}

typedef struct share {
    size_t bytes, most;
    const dp_neighbour *largest;
} share;

static void add(share *to, const dp_neighbour *other, size_t bytes)
{
    to->bytes += bytes;
    if (bytes > to->most)
        *to = (share){to->bytes, bytes, other};
}

/* Nothing is taken from anyone until all that is needed can be had. */
dp_choice dp_choose(const dp_situation *s)
{
    const struct dp_want *want = &s->own->want;
    const dp_neighbour *giver = NULL, *unheard = NULL;
    share shares[DP_HOST_FULL + 1] = {0};
    EACH_OTHER (other, s) {
        struct dp_holding held = dp_holding_at(&other->note, want->gpu, want->group);
        dp_obstacle obstacle = obstacle_of(s, other);
        if (other->is_dead) { /* a group's limit has its memory back at once */
            add(&shares[DP_TURN], other, want->group ? 0 : held.movable + held.fixed);
            continue;
        }
        add(&shares[obstacle], other, held.movable);
        add(&shares[DP_FIXED], other, held.fixed);
        if (obstacle == DP_TURN && held.gpu && other->note.posted_us < want->since_us)
            unheard = other;
        if (!obstacle && held.movable && (!giver || gives_before(s, other, giver)))
            giver = other;
    }
    size_t ready = shares[DP_NO_OBSTACLE].bytes, later = shares[DP_TURN].bytes;
    size_t least = dp_max(dp_excess(s->shortfall, s->slack), 1);
    bool may_be_idler = unheard && s->now_us < want->since_us + HEARING_US;
    if (!may_be_idler && (ready >= s->shortfall || (ready >= least && !later)))
        return (dp_choice){giver, giver && refusal_of(s, giver), DP_NO_OBSTACLE, NULL};
    if (ready + later >= least || unheard)
        return (dp_choice){.obstacle = DP_TURN,
                           .blocker = later ? shares[DP_TURN].largest : unheard};
    static const dp_obstacle causes[] = {DP_HOST_FULL, DP_STOPPED, DP_BUSY, DP_FIXED};
    size_t explained = ready + later;
    for (const dp_obstacle *cause = causes; cause < causes + sizeof causes / sizeof *causes;
         cause++)
        if ((explained += shares[*cause].bytes) >= least)
            return (dp_choice){.obstacle = *cause, .blocker = shares[*cause].largest};
    return (dp_choice){.obstacle = DP_OUTSIDER};
}
