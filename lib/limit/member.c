/* Taking a seat in a group, reading how the group stands, and claiming memory in it. */
#include "limit/seat.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

DP_FORK_SAFE_MUTEX(members_lock, DP_LAYER_GROUP);
pthread_mutex_t *const dp_members_lock = &members_lock;
static dp_member *members;

static void name_ledger(char name[DP_SHARED_FILE_NAME_MAX], const char *group, const char *scope)
{
    char rest[64 + DP_SUBGROUP_NAME_MAX + DP_GROUP_NAME_MAX];
    snprintf(rest, sizeof rest, "%s.%s", scope, group);
    dp_shared_file_name(name, DP_LEDGER_KIND, rest);
}

dp_member *dp_member_new(dp_counter *counter, const char *scope, size_t named_limit,
                         const char *origin)
{
    dp_member *m = calloc(1, sizeof *m);
    if (!m)
        return NULL;
    named_limit = dp_min(named_limit, DP_LEDGER_MOST);
    *m = (dp_member){.counter = counter,
                     .origin = origin,
                     .named = named_limit,
                     .names_own = named_limit > 0,
                     .file.fd = -1,
                     .seen = {.limit = named_limit, .origin = origin}};
    name_ledger(m->name, counter->group, scope);
    DP_LOCK_UNTIL_END(dp_members_lock);
    m->next = members;
    members = m;
    return m;
}

static uint64_t held_entry(const dp_member *m)
{
    return dp_min(m->seen.held + m->claimed, DP_LEDGER_MOST) * 2 + (m->claimed > 0);
}

static bool post_all(const dp_member *m, const dp_shared_file *file, unsigned seat)
{
    return dp_ledger_post(file, DP_COLUMN_HELD, seat, held_entry(m)) &&
           dp_ledger_post(file, DP_COLUMN_NAMED, seat, m->named) &&
           dp_ledger_post(file, DP_COLUMN_WANTED, seat, m->wanted) &&
           dp_ledger_post(file, DP_COLUMN_ANSWERED, seat, m->answered);
}

/* Whoever sits down first has seen the file empty, and has dropped the last group's ruling. */
static devpool_status take_seat(const dp_shared_file *file, void *arg)
{
    dp_member *m = arg;
    dp_found_lock lock;
    uint32_t version = dp_shared_file_version(file);
    if (!dp_shared_file_find_lock(file, 0, 0, &lock))
        DP_TRY(dp_ledger_write_ruling(file, m->ruling));
    else if (version && version != DP_SHARED_FILE_VERSION)
        return dp_fail(DEVPOOL_ERROR_SYSTEM,
                       "its members use version %u of the group's file, and devpool %s uses %d",
                       version, devpool_version(), DP_SHARED_FILE_VERSION);
    size_t lowest = dp_ledger_lowest_limit(file);
    m->named = m->named ? m->named : lowest;
    m->answered = dp_futex_read(file);
    for (unsigned seat = 0; seat < DP_MEMBER_SEATS; seat++) {
        if (post_all(m, file, seat)) {
            m->seat = seat;
            /* A large group is woken only by a newcomer that changes its figures. */
            if (seat < DP_LARGE_GROUP || held_entry(m) ||
                (m->named && (!lowest || m->named < lowest))) {
                dp_ledger_new_epoch(file);
                dp_futex_signal(file);
            }
            return DEVPOOL_OK;
        }
    }
    return DEVPOOL_ERROR_BUSY;
}

/* Also after a fork, and after the file has been removed or the program has closed it. */
static devpool_status keep_seat(dp_member *m)
{
    dp_shared_file fresh;
    dp_shared_file_state state = dp_shared_file_check(&m->file);
    if (state == DP_SHARED_FILE_GOOD)
        return DEVPOOL_OK;
    if (state == DP_SHARED_FILE_LOST)
        m->file.fd = -1; /* the fresh file may get that number */
    devpool_status status = dp_shared_file_join(m->name, take_seat, m, &fresh);
    if (status == DEVPOOL_OK && state == DP_SHARED_FILE_REMOVED)
        dp_futex_signal(&m->file);
    if (status == DEVPOOL_OK || state == DP_SHARED_FILE_LOST)
        dp_shared_file_close(&m->file); /* the old seat has counted until now */
    DP_TRY(status);
    m->file = fresh;
    m->posted = held_entry(m);
    m->mark.is_kept = false;
    m->mark.time_us = 0;
    if (!m->watched && !(m->watched = dp_thread_start("devpool-group", dp_seat_watch, m)))
        dp_log(DEVPOOL_LOG_WARNING, "this process will not give memory back when its group asks, "
                                    "since a thread cannot be started: %m");
    return DEVPOOL_OK;
}

/* What this member must leave for another. */
static size_t others_turn(const dp_member *m)
{
    size_t turn = m->turns ? 0 : dp_ledger_turn(&m->file);
    return turn == m->ignored_turn ? 0 : turn;
}

static void read_standing(dp_member *m)
{
    dp_standing *s = &m->seen;
    if (!m->file.is_open) { /* what cannot be counted cannot be allowed */
        s->others = (dp_holdings){.bytes = m->in_use ? s->limit : 0};
        return;
    }
    m->mark.time_us = dp_now_us();
    m->mark.futex = dp_futex_read(&m->file);
    m->spared = others_turn(m);
    m->mark.is_kept = dp_ledger_read_tally(&m->file, &m->mark.tally) &&
                      !dp_ledger_wants(&m->file).has_untallied && !m->spared;
    dp_ledger_read_ruling(&m->file, &m->ruling);
    size_t lowest = m->ruling.is_set ? m->ruling.limit : dp_ledger_lowest_limit(&m->file);
    bool own_holds = !m->ruling.is_set && m->named && (!lowest || m->named <= lowest);
    s->limit = own_holds ? m->named : lowest;
    s->origin = m->ruling.is_set            ? "set while it ran"
                : own_holds && m->names_own ? m->origin
                                            : "named by another member";
    s->others = dp_ledger_holdings(&m->file);
}

void dp_seat_look(dp_member *m)
{
    if (m->in_use && (m->file.is_open || m->named || !m->complained))
        keep_seat(m);
    read_standing(m);
}

/* Whether `bytes` more fit even if all the growth since the last look is still held. */
static bool surely_fits(const dp_member *m, size_t bytes)
{
    dp_tally now;
    if (m->seen.others.members < DP_LARGE_GROUP || !m->mark.is_kept ||
        dp_shared_file_check(&m->file) != DP_SHARED_FILE_GOOD ||
        !dp_ledger_read_tally(&m->file, &now) || now.epoch != m->mark.tally.epoch ||
        dp_futex_read(&m->file) != m->mark.futex)
        return false;
    dp_standing worst = m->seen;
    worst.others.bytes += (uint32_t)(now.growth - m->mark.tally.growth) * DP_MIB;
    return bytes <= dp_standing_room(worst);
}

static void warn_of_difference(const dp_member *m)
{
    size_t theirs = m->ruling.is_set ? m->ruling.limit : dp_ledger_lowest_limit(&m->file);
    bool lowers_gpu = !m->ruling.is_set && m->named < theirs && strchr(m->counter->name, ':');
    if (m->names_own && theirs != m->named && (theirs || m->ruling.is_set))
        dp_log(
            DEVPOOL_LOG_WARNING, "%s is %s, but the limit of group \"%s\" on %s is %s; %s%s",
            m->origin, dp_size_format(m->named).text, m->counter->group, m->counter->name,
            theirs ? dp_size_format(theirs).text : "none",
            m->ruling.is_set
                ? "that limit was set while the group was running, so it overrides the variable"
                : "the lower limit applies to all members, for as long as a process that set it is "
                  "running",
            lowers_gpu
                ? ". To cap only this job, use `devpool run --job-limit SIZE` or DEVPOOL_GPU_LIMIT"
                : "");
}

devpool_status dp_member_join(dp_member *m)
{
    devpool_status status = DEVPOOL_OK;
    DP_LOCK_UNTIL_END(dp_members_lock);
    if (!m->file.is_open && (status = keep_seat(m)) == DEVPOOL_OK) {
        read_standing(m);
        warn_of_difference(m);
    }
    if (status != DEVPOOL_OK) {
        dp_set_error("group \"%s\" cannot be joined: %s", m->counter->group, devpool_last_error());
        if (!m->named) {
            if (!m->complained)
                dp_log(DEVPOOL_LOG_WARNING, "%s", devpool_last_error());
            m->complained = true;
            status = DEVPOOL_OK;
        }
    }
    m->in_use |= status == DEVPOOL_OK;
    return status;
}

dp_standing dp_member_recall(dp_member *m)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    return m->seen;
}

dp_standing dp_member_look(dp_member *m)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    dp_seat_look(m);
    return m->seen;
}

void dp_member_look_for_room(dp_member *m, size_t bytes)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    if (!surely_fits(m, bytes))
        dp_seat_look(m);
}

/* Opening and closing a file that the process has a seat in would drop the lock that has its pid.
 */
dp_standing dp_member_peek(const char *group, const char *scope, size_t named_limit)
{
    dp_member visitor = {.named = named_limit, .seen.limit = named_limit};
    name_ledger(visitor.name, group, scope);
    DP_LOCK_UNTIL_END(dp_members_lock);
    const dp_member *m = members;
    while (m && (!m->file.is_open || strcmp(m->name, visitor.name) != 0))
        m = m->next;
    if (m)
        return m->seen;
    if (dp_shared_file_open(visitor.name, &visitor.file) == DEVPOOL_OK) {
        if (dp_shared_file_find_lock(&visitor.file, 0, 0, &(dp_found_lock){0}))
            read_standing(&visitor);
        dp_shared_file_close(&visitor.file);
    }
    return visitor.seen;
}

static bool post_held(dp_member *m)
{
    uint64_t entry = held_entry(m);
    if (!dp_seat_is_open(m) || (entry != m->posted && !dp_ledger_change(&m->file, DP_COLUMN_HELD,
                                                                        m->seat, m->posted, entry)))
        return false;
    if (entry / 2 > m->posted / 2)
        m->mark.tally.growth += dp_ledger_tally_growth(&m->file, entry / 2 - m->posted / 2);
    m->posted = entry;
    return true;
}

static bool fits_as_seen(const dp_member *m, size_t bytes)
{
    return !m->seen.limit || bytes <= dp_excess(dp_standing_room(m->seen), m->spared);
}

bool dp_member_claim(dp_member *m, size_t bytes)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    /* A claim that is sure to fail would only get in the way of the member whose turn it is. */
    bool fits = fits_as_seen(m, bytes);
    m->claimed = fits ? dp_min(bytes, DP_LEDGER_MOST) : 0;
    if (fits && !post_held(m)) {
        fits = !m->seen.limit;
    } else if (fits && !surely_fits(m, bytes)) {
        m->seen.others = dp_ledger_holdings(&m->file);
        m->spared = m->seen.others.members ? others_turn(m) : 0;
        fits = fits_as_seen(m, bytes);
    }
    return fits;
}

void dp_member_settle(dp_member *m, size_t held)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    m->claimed = 0;
    m->inherited = dp_min(m->inherited, held);
    m->seen.held = held - m->inherited;
    post_held(m);
}

devpool_status dp_member_rule(dp_member *m, size_t limit)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    DP_TRY(keep_seat(m));
    DP_TRY(dp_ledger_write_ruling(&m->file, (dp_ruling){true, dp_min(limit, DP_LEDGER_MOST)}));
    dp_futex_signal(&m->file);
    read_standing(m);
    return DEVPOOL_OK;
}

dp_holders dp_member_holders(dp_member *m)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    return dp_ledger_holders(&m->file);
}

/* Closing the files leaves their locks to the parent. The child takes a seat of its own when it
 * first grows. */
DP_IN_FORKED_CHILD(leave_seats_to_parent, DP_LAYER_GROUP)
{
    for (dp_member *m = members; m; m = m->next) {
        dp_shared_file_close(&m->file);
        m->watched = m->was_ignored = false;
        m->inherited += m->seen.held;
        m->seen.held = m->wanted = m->turns = 0;
    }
}

/* The last member takes the file away. The others keep their seats until their memory is gone. */
__attribute__((destructor(DP_LAYER_GROUP))) static void tidy_up(void)
{
    /* A signal handler may have called exit with the lock held. */
    for (int tries = 0; pthread_mutex_trylock(dp_members_lock); dp_sleep_us(1000))
        if (++tries == 100)
            return;
    for (dp_member *m = members; m; m = m->next) {
        if (dp_shared_file_check(&m->file) != DP_SHARED_FILE_GOOD)
            continue;
        if (!dp_shared_file_remove_if_unused(&m->file, m->name)) {
            dp_seat_post(m, DP_COLUMN_ANSWERED, m->answered);
        } else {
            dp_shared_file_close(&m->file);
            m->in_use = false;
            m->seen.limit = 0;
        }
    }
    pthread_mutex_unlock(dp_members_lock);
}
