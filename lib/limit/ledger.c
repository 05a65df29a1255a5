#include "limit/ledger.h"

#include "core/error.h"
#include "core/size.h"
#include <unistd.h>

#define SEAT_BITS 48
#define SEAT_SPAN ((off_t)1 << SEAT_BITS)
#define TURN_AT ((off_t)(DP_COLUMN_ANSWERED + 1) * DP_SEATS << SEAT_BITS)
#define RULING_AT ((off_t)sizeof(dp_shared_file_header))
#define TALLY_AT (RULING_AT + DP_RECORD_OVERHEAD + (off_t)sizeof(dp_ruling))

static off_t place_of(dp_column column, unsigned seat)
{
    return ((off_t)column * DP_SEATS + seat) << SEAT_BITS;
}

static dp_lock_owner owner_of(dp_column column)
{
    return column == DP_COLUMN_ANSWERED ? DP_LOCK_OF_PROCESS : DP_LOCK_OF_OPENING;
}

static off_t length_of(dp_column column, uint64_t value)
{
    return column == DP_COLUMN_WANTED && !value ? 0 : (off_t)dp_min(value, SEAT_SPAN - 2) + 1;
}

bool dp_ledger_change(const dp_shared_file *file, dp_column column, unsigned seat, uint64_t from,
                      uint64_t to)
{
    off_t start = place_of(column, seat), length = length_of(column, to);
    if (to >= from)
        return !length || dp_shared_file_lock_as(file, owner_of(column), start, length);
    dp_shared_file_unlock_as(file, owner_of(column), start + length, SEAT_SPAN - length);
    return true;
}

/* One of the two calls makes the whole change. */
bool dp_ledger_post(const dp_shared_file *file, dp_column column, unsigned seat, uint64_t value)
{
    return dp_ledger_change(file, column, seat, 0, value) &&
           dp_ledger_change(file, column, seat, UINT64_MAX, value);
}

bool dp_ledger_take_turn(const dp_shared_file *file, size_t bytes)
{
    return dp_shared_file_lock_as(file, DP_LOCK_OF_OPENING, TURN_AT,
                                  (off_t)(bytes + 1 + dp_random() % 4096));
}

void dp_ledger_end_turn(const dp_shared_file *file)
{
    dp_shared_file_unlock_as(file, DP_LOCK_OF_OPENING, TURN_AT, SEAT_SPAN);
}

size_t dp_ledger_turn(const dp_shared_file *file)
{
    dp_found_lock lock;
    return dp_shared_file_find_lock(file, TURN_AT, 1, &lock) ? (size_t)lock.length : 0;
}

bool dp_ledger_read_tally(const dp_shared_file *file, dp_tally *tally)
{
    return pread(file->fd, tally, sizeof *tally, TALLY_AT) == sizeof *tally;
}

uint32_t dp_ledger_tally_growth(const dp_shared_file *file, size_t bytes)
{
    unsigned shift = bytes <= DP_MIB ? 0 : dp_log2((bytes - 1) / DP_MIB) + 1;
    if (shift < 24 && dp_shared_file_add(file, TALLY_AT, shift))
        return (uint32_t)1 << shift;
    dp_ledger_new_epoch(file);
    return 0;
}

void dp_ledger_new_epoch(const dp_shared_file *file)
{
    uint32_t epoch = (uint32_t)dp_random();
    if (pwrite(file->fd, &epoch, sizeof epoch, TALLY_AT + (off_t)offsetof(dp_tally, epoch)) < 0)
        dp_futex_signal(file);
}

/* A walk over the figures in a column, in no order. The kernel gives any one lock of a range, which
 * leaves the seats on both sides of it. The smaller side goes first, so few are ever left. */
typedef struct scan {
    const dp_shared_file *file;
    dp_column column;
    struct seats {
        unsigned first, end;
    } left[16];
    size_t left_count;
    unsigned seat; /* of the figure that was found last */
    uint64_t value;
} scan;

static scan scan_of(const dp_shared_file *file, dp_column column)
{
    return (scan){.file = file, .column = column, .left = {{0, DP_SEATS}}, .left_count = 1};
}

static bool find_next(scan *s)
{
    while (s->left_count) {
        struct seats seats = s->left[--s->left_count];
        off_t start = place_of(s->column, seats.first), end = place_of(s->column, seats.end);
        dp_found_lock lock;
        if (start >= end || !dp_shared_file_find_lock(s->file, start, end - start, &lock))
            continue;
        if (lock.start < start || lock.length <= 0)
            continue; /* a sweeper's, so there are no members */
        s->seat = seats.first + (unsigned)((lock.start - start) >> SEAT_BITS);
        s->value = (uint64_t)lock.length - 1;
        struct seats below = {seats.first, s->seat}, above = {s->seat + 1, seats.end};
        bool fewer_below = s->seat - seats.first < seats.end - s->seat;
        s->left[s->left_count++] = fewer_below ? above : below;
        s->left[s->left_count++] = fewer_below ? below : above;
        return true;
    }
    return false;
}

dp_holdings dp_ledger_holdings(const dp_shared_file *file)
{
    dp_holdings sum = {0};
    for (scan s = scan_of(file, DP_COLUMN_HELD); find_next(&s);) {
        sum.members++;
        sum.bytes += s.value / 2;
        sum.firm_bytes += s.value % 2 ? 0 : s.value / 2;
    }
    return sum;
}

size_t dp_ledger_lowest_limit(const dp_shared_file *file)
{
    size_t lowest = 0;
    for (scan s = scan_of(file, DP_COLUMN_NAMED); find_next(&s);)
        if (s.value && (!lowest || s.value < lowest))
            lowest = s.value;
    return lowest;
}

dp_wants dp_ledger_wants(const dp_shared_file *file)
{
    dp_wants wants = {0};
    for (scan s = scan_of(file, DP_COLUMN_WANTED); find_next(&s);) {
        wants.bytes += s.value;
        wants.has_untallied |= !s.value;
    }
    return wants;
}

static pid_t pid_at(const dp_shared_file *file, unsigned seat)
{
    dp_found_lock lock;
    return dp_shared_file_find_lock(file, place_of(DP_COLUMN_ANSWERED, seat), 1, &lock) ? lock.pid
                                                                                        : 0;
}

/* An answer from before damage to the futex can be any number, so it must not be past the futex. */
static bool has_answered(uint32_t answer, uint32_t ticket, uint32_t futex)
{
    return answer - ticket <= futex - ticket;
}

dp_holder dp_ledger_largest(const dp_shared_file *file, const uint32_t *ticket,
                            const uint32_t *excuse)
{
    uint32_t answers[DP_SEATS] = {0};
    dp_holder largest = {0};
    for (scan s = scan_of(file, DP_COLUMN_ANSWERED); find_next(&s);)
        answers[s.seat] = (uint32_t)s.value;
    uint32_t futex = dp_futex_read(file);
    for (scan s = scan_of(file, DP_COLUMN_HELD); find_next(&s);) {
        if ((ticket && has_answered(answers[s.seat], *ticket, futex)) ||
            (excuse && !has_answered(answers[s.seat], *excuse, futex)))
            continue;
        if (s.value / 2 > largest.bytes)
            largest = (dp_holder){s.value / 2, pid_at(file, s.seat)};
    }
    return largest;
}

void dp_holders_add(dp_holders *holders, dp_holder holder)
{
    for (dp_holder *place = holders->largest; place < holders->largest + DP_MOST_HOLDERS; place++) {
        if (holder.bytes > place->bytes) {
            dp_holder smaller = *place;
            *place = holder;
            holder = smaller;
        }
    }
}

dp_holders dp_ledger_holders(const dp_shared_file *file)
{
    dp_holders holders = {0};
    /* The seat stands in for the pid until the largest are known. */
    for (scan s = scan_of(file, DP_COLUMN_HELD); find_next(&s);)
        dp_holders_add(&holders, (dp_holder){s.value / 2, (pid_t)s.seat});
    for (size_t i = 0; i < DP_MOST_HOLDERS && holders.largest[i].bytes; i++)
        holders.largest[i].pid = pid_at(file, (unsigned)holders.largest[i].pid);
    return holders;
}

bool dp_ledger_read_ruling(const dp_shared_file *file, dp_ruling *ruling)
{
    return dp_record_read_exactly(file, RULING_AT, ruling, sizeof *ruling);
}

devpool_status dp_ledger_write_ruling(const dp_shared_file *file, dp_ruling ruling)
{
    if ((dp_shared_file_version(file) == DP_SHARED_FILE_VERSION ||
         dp_shared_file_write_header(file)) &&
        dp_record_write(file, RULING_AT, &ruling, sizeof ruling))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_SYSTEM, "the group's file cannot be written: %m");
}
