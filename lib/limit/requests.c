/* Asking a group's other members for memory, one member at a time, and answering them. */
#include "limit/reclaim.h"
#include "limit/seat.h"
#include <stdio.h>
#include <string.h>

#define PATIENCE_US 1000000
/* For members that have still not answered the request before. */
#define SHORT_PATIENCE_US 10000
#define LONGEST_QUEUE_US 10000000
/* Members in later seats wake less often, so a large group wakes little more than a small one. */
#define WATCH_PERIOD_MS 250
#define PERIOD_PER_SEAT_MS 100
/* Well before the tally can wrap. */
#define LONGEST_TRUST_US 3600000000u

/* The last request that some member did not answer in time, or NULL. */
static const uint32_t *ignored_request(const dp_member *m)
{
    return m->was_ignored ? &m->ignored_ticket : NULL;
}

void dp_member_take_turn(dp_member *m, size_t bytes)
{
    uint64_t began = dp_now_us(), last_news = began;
    DP_LOCK_UNTIL_END(dp_members_lock);
    for (size_t seen = 0, pause = 50; !m->turns; pause = dp_min(pause * 3 / 2, 1000)) {
        if (!dp_seat_is_open(m) || dp_ledger_take_turn(&m->file, bytes))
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
        pthread_mutex_unlock(dp_members_lock);
        dp_sleep_us((long)(pause + dp_random() % pause));
        pthread_mutex_lock(dp_members_lock);
    }
    m->turns++;
    m->spared = 0;
}

void dp_member_end_turn(dp_member *m)
{
    DP_LOCK_UNTIL_END(dp_members_lock);
    if (m->turns && !--m->turns && dp_seat_is_open(m))
        dp_ledger_end_turn(&m->file);
}

void dp_member_ask(dp_member *m, size_t bytes, size_t enough)
{
    bytes = dp_min(bytes, DP_LEDGER_MOST);
    DP_LOCK_UNTIL_END(dp_members_lock);
    m->wanted += bytes;
    bool waits = dp_seat_post(m, DP_COLUMN_WANTED, m->wanted);
    uint64_t last_news = dp_now_us();
    uint32_t ticket = waits ? dp_futex_signal(&m->file) : 0;
    size_t least = m->seen.others.bytes;
    for (size_t pause = 50; waits; pause = dp_min(pause * 3 / 2, 2000)) {
        pthread_mutex_unlock(dp_members_lock);
        dp_sleep_us((long)(pause + dp_random() % pause));
        pthread_mutex_lock(dp_members_lock);
        uint64_t waited = dp_now_us() - last_news;
        const uint32_t *excuse = waited > SHORT_PATIENCE_US ? ignored_request(m) : NULL;
        bool silent = dp_ledger_largest(&m->file, &ticket, excuse).bytes;
        dp_seat_look(m);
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
    dp_seat_post(m, DP_COLUMN_WANTED, m->wanted);
}

void dp_member_name_holder(dp_member *m, char *text, size_t capacity)
{
    char who[48] = "a process in another PID namespace";
    pthread_mutex_lock(dp_members_lock);
    dp_holder holder = dp_ledger_largest(&m->file, ignored_request(m), NULL);
    bool has_seat = m->file.is_open, silent = m->was_ignored && holder.bytes;
    if (!holder.bytes)
        holder = dp_ledger_largest(&m->file, NULL, NULL);
    pthread_mutex_unlock(dp_members_lock);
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
    uint64_t n = m->seen.others.members, age = dp_now_us() - m->mark.time_us;
    bool may_be_freed =
        dp_standing_excess(m->seen) || (!m->ruling.is_set && m->seen.limit != m->named);
    if (n < DP_LARGE_GROUP || dp_shared_file_check(&m->file) != DP_SHARED_FILE_GOOD ||
        age > LONGEST_TRUST_US || (may_be_freed && age > 16 * n * n * n))
        return true;
    return signalled &&
           (wants.has_untallied || !dp_ledger_read_tally(&m->file, &tally) ||
            tally.epoch != m->mark.tally.epoch || !dp_ledger_read_ruling(&m->file, &ruling) ||
            memcmp(&ruling, &m->ruling, sizeof ruling) != 0);
}

void *dp_seat_watch(void *arg)
{
    dp_member *m = arg;
    size_t followed = 0;
    for (bool was_over = false;;) {
        pthread_mutex_lock(dp_members_lock);
        uint32_t heard = dp_futex_read(&m->file);
        bool signalled = heard != m->answered;
        dp_wants wants = dp_ledger_wants(&m->file);
        if (is_look_due(m, signalled, wants))
            dp_seat_look(m);
        if (dp_seat_is_open(m) && !is_whole(&m->file)) {
            dp_ledger_write_ruling(&m->file, m->ruling);
            dp_ledger_new_epoch(&m->file);
        }
        pthread_mutex_unlock(dp_members_lock);

        dp_standing now = dp_member_recall(m);
        size_t wanted = wants.bytes, excess = dp_standing_excess(now);
        if (wanted || excess)
            dp_trim_in_background(m->counter, dp_max(wanted, excess));
        if (now.limit != followed || was_over != (excess > 0))
            dp_notify_in_background(m->counter);
        followed = now.limit;
        was_over = excess > 0;

        pthread_mutex_lock(dp_members_lock);
        /* Even if it is the same: this lock goes if the program opens and closes the file. */
        if (dp_seat_is_open(m))
            dp_ledger_change(&m->file, DP_COLUMN_ANSWERED, m->seat, m->answered, heard);
        m->answered = heard;
        long period =
            WATCH_PERIOD_MS + PERIOD_PER_SEAT_MS * (long)dp_min(m->seat, m->seen.others.members);
        dp_shared_file file = m->file;
        pthread_mutex_unlock(dp_members_lock);
        dp_futex_wait(&file, heard, period);
    }
    return NULL;
}
