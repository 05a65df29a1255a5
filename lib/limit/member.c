#include "limit/member.h"

#include "core/error.h"
#include "core/lock.h"
#include "limit/reclaim.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE_US 1000000
/* For members that have still not answered the request before. */
#define SHORT_PATIENCE_US 10000
#define LONGEST_QUEUE_US 10000000
/* Members in later seats wake less often, so a large group wakes little more than a small one. */
#define WATCH_PERIOD_MS 250
#define PERIOD_PER_SEAT_MS 100
/* With this many others, a member relies on the tally where it can. */
#define LARGE_GROUP 8
/* Well before the tally can wrap. */
#define LONGEST_TRUST_US 3600000000u

struct dp_member {
    dp_member *next;
    dp_counter *counter;
    char name[DP_SHARED_FILE_NAME_MAX];
    const char *origin;
    size_t named;
    bool names_own; /* else `named` is the limit that it found when it joined */
    bool in_use, watched, complained;

    dp_shared_file file;
    unsigned seat;
    size_t held, claimed;
    uint64_t posted;  /* in the column of what is held */
    size_t inherited; /* what a forked child holds of its parent's memory is not charged again */
    size_t wanted;
    uint32_t answered;
    bool was_ignored;
    uint32_t ignored_ticket;
    unsigned turns;      /* of its threads, which share one */
    size_t spared;       /* for another member's turn, as last seen */
    size_t ignored_turn; /* another member's, which did not end */
    dp_ruling ruling;
    dp_standing seen;
    struct { /* as they were just before `seen` was read */
        uint64_t time_us;
        uint32_t futex;
        dp_tally tally; /* with this member's growth since then */
        bool is_kept;   /* by all members, and no other has the turn */
    } mark;
};

DP_FORK_SAFE_MUTEX(members_lock, DP_LAYER_GROUP);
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
    pthread_mutex_lock(&members_lock);
    m->next = members;
    members = m;
    pthread_mutex_unlock(&members_lock);
    return m;
}

static uint64_t held_entry(const dp_member *m)
{
    return dp_min(m->held - m->inherited + m->claimed, DP_LEDGER_MOST) * 2 + (m->claimed > 0);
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
            if (seat < LARGE_GROUP || held_entry(m) ||
                (m->named && (!lowest || m->named < lowest))) {
                dp_ledger_new_epoch(file);
                dp_futex_signal(file);
            }
            return DEVPOOL_OK;
        }
    }
    return DEVPOOL_ERROR_BUSY;
}

static void *watch(void *arg);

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
    if (!m->watched && !(m->watched = dp_thread_start("devpool-group", watch, m)))
        dp_log(DEVPOOL_LOG_WARNING, "no thread can answer the group's requests to trim: %m");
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

static void look(dp_member *m)
{
    if (m->in_use && (m->file.is_open || m->named || !m->complained))
        keep_seat(m);
    read_standing(m);
}

/* Whether `bytes` more fit even if all the growth since the last look is still held. */
static bool surely_fits(const dp_member *m, size_t bytes)
{
    dp_tally now;
    if (m->seen.others.members < LARGE_GROUP || !m->mark.is_kept ||
        dp_shared_file_check(&m->file) != DP_SHARED_FILE_GOOD ||
        !dp_ledger_read_tally(&m->file, &now) || now.epoch != m->mark.tally.epoch ||
        dp_futex_read(&m->file) != m->mark.futex)
        return false;
    dp_standing worst = m->seen;
    worst.held = m->held - m->inherited;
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
            m->ruling.is_set ? "that was set while it ran, and stays"
                             : "the lower one holds for all members while one that names it runs",
            lowers_gpu
                ? ". To cap only this job, use `devpool run --job-limit SIZE` or DEVPOOL_GPU_LIMIT"
                : "");
}

devpool_status dp_member_join(dp_member *m)
{
    devpool_status status = DEVPOOL_OK;
    pthread_mutex_lock(&members_lock);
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
    pthread_mutex_unlock(&members_lock);
    return status;
}

static dp_standing standing(dp_member *m, bool afresh)
{
    pthread_mutex_lock(&members_lock);
    if (afresh)
        look(m);
    dp_standing s = m->seen;
    s.held = m->held - m->inherited;
    pthread_mutex_unlock(&members_lock);
    return s;
}

dp_standing dp_member_recall(dp_member *m)
{
    return standing(m, false);
}

dp_standing dp_member_look(dp_member *m)
{
    return standing(m, true);
}

void dp_member_look_for_room(dp_member *m, size_t bytes)
{
    pthread_mutex_lock(&members_lock);
    if (!surely_fits(m, bytes))
        look(m);
    pthread_mutex_unlock(&members_lock);
}

/* Opening and closing a file that the process has a seat in would drop the lock that has its pid.
 */
dp_standing dp_member_peek(const char *group, const char *scope, size_t named_limit)
{
    dp_member visitor = {.named = named_limit, .seen.limit = named_limit};
    name_ledger(visitor.name, group, scope);
    pthread_mutex_lock(&members_lock);
    const dp_member *m = members;
    while (m && (!m->file.is_open || strcmp(m->name, visitor.name) != 0))
        m = m->next;
    if (m) {
        visitor.seen = m->seen;
        visitor.seen.held = m->held - m->inherited;
    } else if (dp_shared_file_open(visitor.name, &visitor.file) == DEVPOOL_OK) {
        if (dp_shared_file_find_lock(&visitor.file, 0, 0, &(dp_found_lock){0}))
            read_standing(&visitor);
        dp_shared_file_close(&visitor.file);
    }
    pthread_mutex_unlock(&members_lock);
    return visitor.seen;
}

static bool post(const dp_member *m, dp_column column, uint64_t value)
{
    return dp_shared_file_check(&m->file) != DP_SHARED_FILE_LOST &&
           dp_ledger_post(&m->file, column, m->seat, value);
}

static bool post_held(dp_member *m)
{
    uint64_t entry = held_entry(m);
    if (dp_shared_file_check(&m->file) == DP_SHARED_FILE_LOST ||
        (entry != m->posted &&
         !dp_ledger_change(&m->file, DP_COLUMN_HELD, m->seat, m->posted, entry)))
        return false;
    if (entry / 2 > m->posted / 2)
        m->mark.tally.growth += dp_ledger_tally_growth(&m->file, entry / 2 - m->posted / 2);
    m->posted = entry;
    return true;
}

static bool fits_as_seen(dp_member *m, size_t bytes)
{
    m->seen.held = m->held - m->inherited;
    return !m->seen.limit || bytes <= dp_excess(dp_standing_room(m->seen), m->spared);
}

bool dp_member_claim(dp_member *m, size_t bytes)
{
    pthread_mutex_lock(&members_lock);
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
    pthread_mutex_unlock(&members_lock);
    return fits;
}

void dp_member_settle(dp_member *m, size_t held)
{
    pthread_mutex_lock(&members_lock);
    m->held = held;
    m->claimed = 0;
    m->inherited = dp_min(m->inherited, held);
    post_held(m);
    pthread_mutex_unlock(&members_lock);
}

devpool_status dp_member_rule(dp_member *m, size_t limit)
{
    pthread_mutex_lock(&members_lock);
    devpool_status status = keep_seat(m);
    if (status == DEVPOOL_OK)
        status = dp_ledger_write_ruling(&m->file, (dp_ruling){true, dp_min(limit, DP_LEDGER_MOST)});
    if (status == DEVPOOL_OK) {
        dp_futex_signal(&m->file);
        read_standing(m);
    }
    pthread_mutex_unlock(&members_lock);
    return status;
}

/* The last request that some member did not answer in time, or NULL. */
static const uint32_t *ignored_request(const dp_member *m)
{
    return m->was_ignored ? &m->ignored_ticket : NULL;
}

void dp_member_take_turn(dp_member *m, size_t bytes)
{
    uint64_t began = dp_now_us(), last_news = began;
    pthread_mutex_lock(&members_lock);
    for (size_t seen = 0, pause = 50; !m->turns; pause = dp_min(pause * 3 / 2, 1000)) {
        if (dp_shared_file_check(&m->file) == DP_SHARED_FILE_LOST ||
            dp_ledger_take_turn(&m->file, bytes))
            break;
        size_t turn = dp_ledger_turn(&m->file);
        uint64_t now = dp_now_us();
        last_news = turn == seen ? last_news : now;
        seen = turn;
        if (now - last_news > PATIENCE_US || now - began > LONGEST_QUEUE_US ||
            (turn && turn == m->ignored_turn)) {
            m->ignored_turn = turn;
            break;
        }
        pthread_mutex_unlock(&members_lock);
        dp_sleep_us((long)(pause + dp_random() % pause));
        pthread_mutex_lock(&members_lock);
    }
    m->turns++;
    m->spared = 0;
    pthread_mutex_unlock(&members_lock);
}

void dp_member_end_turn(dp_member *m)
{
    pthread_mutex_lock(&members_lock);
    if (m->turns && !--m->turns && dp_shared_file_check(&m->file) != DP_SHARED_FILE_LOST)
        dp_ledger_end_turn(&m->file);
    pthread_mutex_unlock(&members_lock);
}

void dp_member_ask(dp_member *m, size_t bytes, size_t enough)
{
    bytes = dp_min(bytes, DP_LEDGER_MOST);
    pthread_mutex_lock(&members_lock);
    m->wanted += bytes;
    bool waits = post(m, DP_COLUMN_WANTED, m->wanted);
    uint64_t last_news = dp_now_us();
    uint32_t ticket = waits ? dp_futex_signal(&m->file) : 0;
    size_t least = m->seen.others.bytes;
    for (size_t pause = 50; waits; pause = dp_min(pause * 3 / 2, 2000)) {
        pthread_mutex_unlock(&members_lock);
        dp_sleep_us((long)(pause + dp_random() % pause));
        pthread_mutex_lock(&members_lock);
        uint64_t waited = dp_now_us() - last_news;
        const uint32_t *excuse = waited > SHORT_PATIENCE_US ? ignored_request(m) : NULL;
        bool silent = dp_ledger_largest(&m->file, &ticket, excuse).bytes;
        look(m);
        m->seen.held = m->held - m->inherited;
        waits = silent && dp_standing_room(m->seen) < enough;
        if (m->seen.others.bytes < least) { /* giving back many pages takes a while */
            least = m->seen.others.bytes;
            last_news = dp_now_us();
        } else if (waits && waited > PATIENCE_US) {
            m->was_ignored = true;
            m->ignored_ticket = ticket;
            break;
        }
    }
    m->wanted -= bytes;
    post(m, DP_COLUMN_WANTED, m->wanted);
    pthread_mutex_unlock(&members_lock);
}

dp_holders dp_member_holders(dp_member *m)
{
    pthread_mutex_lock(&members_lock);
    dp_holders holders = dp_ledger_holders(&m->file);
    pthread_mutex_unlock(&members_lock);
    return holders;
}

void dp_member_name_holder(dp_member *m, char *text, size_t capacity)
{
    char who[48] = "a process in another PID namespace";
    pthread_mutex_lock(&members_lock);
    dp_holder holder = dp_ledger_largest(&m->file, ignored_request(m), NULL);
    bool has_seat = m->file.is_open, silent = m->was_ignored && holder.bytes;
    if (!holder.bytes)
        holder = dp_ledger_largest(&m->file, NULL, NULL);
    pthread_mutex_unlock(&members_lock);
    if (holder.pid)
        snprintf(who, sizeof who, "process %d", (int)holder.pid);
    if (holder.bytes)
        snprintf(text, capacity, ", %s of it by %s%s", dp_size_format(holder.bytes).text, who,
                 silent ? ", which did not answer" : "");
    else
        snprintf(text, capacity, "%s", has_seat ? "" : "; the group's file cannot be used");
}

static bool is_whole(const dp_shared_file *file)
{
    dp_ruling ruling;
    return dp_shared_file_version(file) == DP_SHARED_FILE_VERSION &&
           dp_ledger_read_ruling(file, &ruling);
}

/* Nobody signals when a member dies, which matters to one that is over the limit or under
 * another's. Those look at such intervals that the whole group spends the same time on it at any
 * size. */
static bool is_look_due(const dp_member *m, bool signalled, dp_wants wants)
{
    dp_tally tally;
    dp_ruling ruling;
    dp_standing now = m->seen;
    now.held = m->held - m->inherited;
    uint64_t n = now.others.members, age = dp_now_us() - m->mark.time_us;
    bool may_be_freed = dp_standing_excess(now) || (!m->ruling.is_set && now.limit != m->named);
    if (n < LARGE_GROUP || dp_shared_file_check(&m->file) != DP_SHARED_FILE_GOOD ||
        age > LONGEST_TRUST_US || (may_be_freed && age > 16 * n * n * n))
        return true;
    return signalled &&
           (wants.has_untallied || !dp_ledger_read_tally(&m->file, &tally) ||
            tally.epoch != m->mark.tally.epoch || !dp_ledger_read_ruling(&m->file, &ruling) ||
            memcmp(&ruling, &m->ruling, sizeof ruling) != 0);
}

/* Answers the others, and follows the limit, even while the program makes no calls. */
static void *watch(void *arg)
{
    dp_member *m = arg;
    size_t followed = 0;
    for (bool was_over = false;;) {
        pthread_mutex_lock(&members_lock);
        uint32_t heard = dp_futex_read(&m->file);
        bool signalled = heard != m->answered;
        dp_wants wants = dp_ledger_wants(&m->file);
        if (is_look_due(m, signalled, wants))
            look(m);
        if (dp_shared_file_check(&m->file) != DP_SHARED_FILE_LOST && !is_whole(&m->file)) {
            dp_ledger_write_ruling(&m->file, m->ruling);
            dp_ledger_new_epoch(&m->file);
        }
        pthread_mutex_unlock(&members_lock);

        dp_standing now = dp_member_recall(m);
        size_t wanted = wants.bytes, excess = dp_standing_excess(now);
        if (wanted || excess)
            dp_trim_in_background(m->counter, dp_max(wanted, excess));
        if (now.limit != followed || was_over != (excess > 0))
            dp_notify_in_background(m->counter);
        followed = now.limit;
        was_over = excess > 0;

        pthread_mutex_lock(&members_lock);
        /* Even if it is the same: this lock goes if the program opens and closes the file. */
        if (dp_shared_file_check(&m->file) != DP_SHARED_FILE_LOST)
            dp_ledger_change(&m->file, DP_COLUMN_ANSWERED, m->seat, m->answered, heard);
        m->answered = heard;
        long period =
            WATCH_PERIOD_MS + PERIOD_PER_SEAT_MS * (long)dp_min(m->seat, m->seen.others.members);
        dp_shared_file file = m->file;
        pthread_mutex_unlock(&members_lock);
        dp_futex_wait(&file, heard, period);
    }
    return NULL;
}

/* Closing the files leaves their locks to the parent. The child takes a seat of its own when it
 * first grows. */
static void leave_seats_to_parent(void)
{
    for (dp_member *m = members; m; m = m->next) {
        dp_shared_file_close(&m->file);
        m->watched = m->was_ignored = false;
        m->inherited = m->held;
        m->wanted = m->turns = 0;
    }
}

__attribute__((constructor(DP_LAYER_GROUP))) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, leave_seats_to_parent);
}

/* The last member takes the file away. The others keep their seats until their memory is gone. */
__attribute__((destructor(DP_LAYER_GROUP))) static void tidy_up(void)
{
    /* A signal handler may have called exit with the lock held. */
    for (int tries = 0; pthread_mutex_trylock(&members_lock); dp_sleep_us(1000))
        if (++tries == 100)
            return;
    for (dp_member *m = members; m; m = m->next) {
        if (dp_shared_file_check(&m->file) != DP_SHARED_FILE_GOOD)
            continue;
        if (!dp_shared_file_remove_if_unused(&m->file, m->name)) {
            post(m, DP_COLUMN_ANSWERED, m->answered);
        } else {
            dp_shared_file_close(&m->file);
            m->in_use = false;
            m->seen.limit = 0;
        }
    }
    pthread_mutex_unlock(&members_lock);
}
