#include "limit/ledger.h"

#include "core/error.h"
#include "core/size.h"
#include <unistd.h>

#define SEAT_BITS 48
#define SEAT_SPAN ((off_t)1 << SEAT_BITS)
#define TURN_AT ((off_t)(DP_COLUMN_ANSWERED + 1) * DP_SEATS << SEAT_BITS)
#define RULING_AT ((off_t)sizeof(dp_shared_file_header))
#define TALLY_AT (RULING_AT + DP_RECORD_OVERHEAD + (off_t)sizeof(dp_ruling))

typedef struct entry {
    unsigned seat;
    uint64_t value;
} entry;

typedef void visitor(const entry *e, void *arg);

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

/* The kernel gives any one lock of a range. Only the smaller side of it is a recursive call. */
static void scan_seats(const dp_shared_file *file, dp_column column, unsigned first, unsigned end,
                       visitor *visit, void *arg)
{
    dp_found_lock lock;
    while (first < end && dp_shared_file_find_lock(file, place_of(column, first),
                                                   (off_t)(end - first) << SEAT_BITS, &lock)) {
        if (lock.start < place_of(column, first) || lock.length <= 0)
            return; /* a sweeper's, so there are no members */
        unsigned seat = (unsigned)((lock.start - place_of(column, 0)) >> SEAT_BITS);
        visit(&(entry){seat, (uint64_t)lock.length - 1}, arg);
        if (seat - first < end - seat) {
            scan_seats(file, column, first, seat, visit, arg);
            first = seat + 1;
        } else {
            scan_seats(file, column, seat + 1, end, visit, arg);
            end = seat;
        }
    }
}

static void scan(const dp_shared_file *file, dp_column column, visitor *visit, void *arg)
{
    scan_seats(file, column, 0, DP_SEATS, visit, arg);
}

static void add_holding(const entry *e, void *arg)
{
    dp_holdings *sum = arg;
    sum->members++;
    sum->bytes += e->value / 2;
    sum->firm_bytes += e->value % 2 ? 0 : e->value / 2;
}

dp_holdings dp_ledger_holdings(const dp_shared_file *file)
{
    dp_holdings sum = {0};
    scan(file, DP_COLUMN_HELD, add_holding, &sum);
    return sum;
}

static void keep_lowest(const entry *e, void *arg)
{
    size_t *lowest = arg;
    if (e->value && (!*lowest || e->value < *lowest))
        *lowest = e->value;
}

size_t dp_ledger_lowest_limit(const dp_shared_file *file)
{
    size_t lowest = 0;
    scan(file, DP_COLUMN_NAMED, keep_lowest, &lowest);
    return lowest;
}

static void add_want(const entry *e, void *arg)
{
    dp_wants *wants = arg;
    wants->bytes += e->value;
    wants->has_untallied |= !e->value;
}

dp_wants dp_ledger_wants(const dp_shared_file *file)
{
    dp_wants wants = {0};
    scan(file, DP_COLUMN_WANTED, add_want, &wants);
    return wants;
}

static pid_t pid_at(const dp_shared_file *file, unsigned seat)
{
    dp_found_lock lock;
    return dp_shared_file_find_lock(file, place_of(DP_COLUMN_ANSWERED, seat), 1, &lock) ? lock.pid
                                                                                        : 0;
}

typedef struct roll_call {
    const dp_shared_file *file;
    const uint32_t *ticket, *excuse;
    uint32_t futex, answers[DP_SEATS];
    dp_holder largest;
} roll_call;

static void note_answer(const entry *e, void *arg)
{
    ((roll_call *)arg)->answers[e->seat] = (uint32_t)e->value;
}

/* An answer from before damage to the futex can be any number, so it must not be past the futex. */
static bool has_answered(const roll_call *call, unsigned seat, uint32_t ticket)
{
    return call->answers[seat] - ticket <= call->futex - ticket;
}

static void keep_largest(const entry *e, void *arg)
{
    roll_call *call = arg;
    if ((call->ticket && has_answered(call, e->seat, *call->ticket)) ||
        (call->excuse && !has_answered(call, e->seat, *call->excuse)))
        return;
    if (e->value / 2 > call->largest.bytes)
        call->largest = (dp_holder){e->value / 2, pid_at(call->file, e->seat)};
}

dp_holder dp_ledger_largest(const dp_shared_file *file, const uint32_t *ticket,
                            const uint32_t *excuse)
{
    roll_call call = {.file = file, .ticket = ticket, .excuse = excuse};
    scan(file, DP_COLUMN_ANSWERED, note_answer, &call);
    call.futex = dp_futex_read(file);
    scan(file, DP_COLUMN_HELD, keep_largest, &call);
    return call.largest;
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

/* The seat stands in for the pid until the largest are known. */
static void add_holder(const entry *e, void *holders)
{
    dp_holders_add(holders, (dp_holder){e->value / 2, (pid_t)e->seat});
}

dp_holders dp_ledger_holders(const dp_shared_file *file)
{
    dp_holders holders = {0};
    scan(file, DP_COLUMN_HELD, add_holder, &holders);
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
