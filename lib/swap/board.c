#include "swap/board.h"

#include "core/error.h"
#include "core/lock.h"
#include <sys/stat.h>

#define SLOT 1024
_Static_assert(sizeof(dp_note) + DP_RECORD_OVERHEAD <= SLOT, "a note fits its slot");

DP_FORK_SAFE_MUTEX(board_lock, DP_LAYER_GROUP);
static dp_shared_file file = {.fd = -1};
static char name[DP_SHARED_FILE_NAME_MAX];
static unsigned seat;
static bool has_ended;
static _Atomic uint32_t own_signals; /* while there is no file */

static uint64_t hash(const char *text)
{
    uint64_t sum = 0xcbf29ce484222325u;
    for (; *text; text++)
        sum = (sum ^ (unsigned char)*text) * 0x100000001b3u;
    return sum | 1;
}

uint64_t dp_key_of_gpu(const dp_counter *counter)
{
    return hash(dp_uuid_of(counter->device).text);
}

uint64_t dp_key_of_group(const dp_counter *counter)
{
    return counter->member ? hash(counter->group) : 0;
}

static off_t place_of(unsigned number)
{
    return (off_t)(number + 1) * SLOT;
}

static bool read_seat(const dp_shared_file *from, unsigned number, dp_neighbour *other)
{
    dp_found_lock lock = {0};
    other->is_dead = !dp_shared_file_find_lock(from, place_of(number), 1, &lock);
    other->pid = lock.pid;
    return dp_record_read_exactly(from, place_of(number), &other->note, sizeof other->note) &&
           (!other->is_dead || dp_now_us() - other->note.posted_us < DP_SILENCE_US);
}

/* The note of a member that has just died is left up for as long as there is another seat. */
static devpool_status take_seat(const dp_shared_file *opened, void *arg)
{
    uint32_t version = dp_shared_file_version(opened);
    (void)arg;
    if (version && version != DP_SHARED_FILE_VERSION &&
        dp_shared_file_find_lock(opened, 0, 0, &(dp_found_lock){0}))
        return dp_fail(DEVPOOL_ERROR_SYSTEM,
                       "the other processes use version %u of its file, and devpool %s uses %d",
                       version, devpool_version(), DP_SHARED_FILE_VERSION);
    for (unsigned tries = 0; tries < 2 * DP_SWAP_SEATS; tries++) {
        seat = tries % DP_SWAP_SEATS;
        if ((tries >= DP_SWAP_SEATS || !read_seat(opened, seat, &(dp_neighbour){.pid = 0})) &&
            dp_shared_file_lock(opened, place_of(seat), 1)) {
            if (version != DP_SHARED_FILE_VERSION)
                dp_shared_file_write_header(opened);
            return DEVPOOL_OK;
        }
    }
    return DEVPOOL_ERROR_BUSY;
}

/* The lock goes whenever the process closes any descriptor of the file, so it is taken anew. */
static bool keep_seat(void)
{
    static bool has_complained;
    static uint64_t next_try_us;
    if (dp_shared_file_check(&file) == DP_SHARED_FILE_GOOD &&
        dp_shared_file_lock(&file, place_of(seat), 1))
        return true;
    dp_shared_file_close(&file);
    dp_shared_file_name(name, "swap", "board");
    if (has_ended || dp_now_us() < next_try_us)
        return false;
    if (dp_shared_file_join(name, take_seat, NULL, &file) == DEVPOOL_OK)
        return true;
    if (!has_complained)
        dp_log(DEVPOOL_LOG_WARNING, "--swap cannot reach other processes: %s",
               devpool_last_error());
    has_complained = true;
    next_try_us = dp_now_us() + DP_SILENCE_US;
    return false;
}

bool dp_board_post(const dp_note *note)
{
    DP_LOCK_UNTIL_END(&board_lock);
    return keep_seat() && dp_record_write(&file, place_of(seat), note, sizeof *note);
}

size_t dp_board_read(dp_neighbour *others)
{
    struct stat about;
    size_t count = 0;
    DP_LOCK_UNTIL_END(&board_lock);
    if (!file.is_open) /* a program may ask what is free before its keeper has first posted */
        keep_seat();
    if (dp_shared_file_check(&file) == DP_SHARED_FILE_LOST || fstat(file.fd, &about))
        return 0;
    for (unsigned i = 0; i < DP_SWAP_SEATS && place_of(i) < about.st_size; i++)
        count += i != seat && read_seat(&file, i, &others[count]);
    return count;
}

void dp_board_signal(void)
{
    DP_LOCK_UNTIL_END(&board_lock);
    if (dp_shared_file_check(&file) != DP_SHARED_FILE_LOST) {
        dp_futex_signal(&file);
    } else {
        own_signals++;
        dp_word_wake(&own_signals);
    }
}

uint32_t dp_board_signals(void)
{
    DP_LOCK_UNTIL_END(&board_lock);
    return file.is_open ? dp_futex_read(&file) : own_signals;
}

void dp_board_wait(uint32_t heard, long milliseconds)
{
    pthread_mutex_lock(&board_lock);
    dp_shared_file now = file;
    pthread_mutex_unlock(&board_lock);
    if (now.is_open)
        dp_futex_wait(&now, heard, milliseconds);
    else
        dp_word_wait(&own_signals, heard, (uint64_t)milliseconds * 1000);
}

DP_IN_FORKED_CHILD(leave_seat_to_parent, DP_LAYER_GROUP)
{
    dp_shared_file_close(&file);
}

__attribute__((destructor(DP_LAYER_GROUP))) static void tidy_up(void)
{
    if (pthread_mutex_trylock(&board_lock)) /* a later process sweeps it away */
        return;
    has_ended = true;
    if (dp_shared_file_check(&file) == DP_SHARED_FILE_GOOD)
        dp_shared_file_remove_if_unused(&file, name);
    pthread_mutex_unlock(&board_lock);
}
