/* What work does to simulated memory: who uses which bytes, and what they hold. */
#include "ctx/runtime/sim/sim.h"
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The part of an address range that lies in one piece of memory. */
typedef struct piece {
    sim_physical *physical;
    sim_mapping *mapping; /* NULL on the host */
    size_t start, end;    /* offsets in `physical` */
} piece;

/* All host memory, with addresses for offsets. Only its uses are kept. */
static sim_physical host;

static bool find_piece(uintptr_t address, size_t size, piece *out)
{
    if (address < SIM_FIRST_ADDRESS) {
        *out = (piece){&host, NULL, address, address + size};
        return true;
    }
    sim_mapping *m = dp_sim_find_mapping(address);
    if (!m || !(m->access >> m->physical->gpu & 1)) {
        (void)dp_sim_fault("work touches %#zx, which is not mapped: it sleeps, or was given back",
                           address);
        return false;
    }
    *out = (piece){m->physical, m, address - m->start, dp_min(address + size, m->end) - m->start};
    return true;
}

static void note_piece(const piece *p, sim_use added, uintptr_t address)
{
    sim_stream *stream = added.mark.stream;
    size_t kept = 0;
    for (size_t i = 0; i < p->physical->uses.count; i++) {
        sim_use use = p->physical->uses.items[i];
        if (dp_sim_seen(use.mark))
            continue;
        if (use.start < added.end && added.start < use.end) {
            bool ordered = dp_sim_ordered_after(stream, use.mark);
            if (!ordered && (added.writes || use.writes))
                (void)dp_sim_fault("streams %llu and %llu use the bytes at %#zx in no order",
                                   (unsigned long long)use.mark.stream->id,
                                   (unsigned long long)stream->id, address);
            /* Whatever is ordered after the new use is then ordered after this one too. */
            if (ordered && (added.writes || !use.writes) && added.start <= use.start &&
                use.end <= added.end && use.through == added.through)
                continue;
        }
        p->physical->uses.items[kept++] = use;
    }
    p->physical->uses.count = kept;
    SIM_PUSH(&p->physical->uses, added);
}

static void note_range(sim_stream *stream, uintptr_t address, size_t size, bool writes)
{
    sim_mark mark = {stream, stream->queued};
    piece p;
    for (size_t done = 0; done < size && find_piece(address + done, size - done, &p);
         done += p.end - p.start)
        note_piece(&p, (sim_use){p.start, p.end, mark, p.mapping, writes}, address + done);
}

void dp_sim_note_uses(sim_stream *stream, const sim_work *work)
{
    if (work->kind == SIM_COPY)
        note_range(stream, work->source, work->size, false);
    note_range(stream, work->address, work->size, work->kind != SIM_CHECK);
}

bool dp_sim_mapping_in_use(const sim_mapping *mapping)
{
    for (size_t i = 0; i < mapping->physical->uses.count; i++) {
        sim_use use = mapping->physical->uses.items[i];
        if (use.through == mapping && !dp_sim_seen(use.mark))
            return true;
    }
    return false;
}

bool dp_sim_host_in_use(uintptr_t address, size_t size)
{
    for (size_t i = 0; i < host.uses.count; i++) {
        sim_use use = host.uses.items[i];
        if (use.start < address + size && address < use.end && !dp_sim_seen(use.mark))
            return true;
    }
    return false;
}

static unsigned char pattern_byte(uint64_t pattern, size_t offset)
{
    return (unsigned char)(pattern >> offset % 8 * 8);
}

/* `to` is where the byte at offset `start` lies. */
static void write_pattern(unsigned char *to, size_t start, size_t end, uint64_t pattern)
{
    size_t size = end - start;
    for (size_t i = 0; i < dp_min(size, 8); i++)
        to[i] = pattern_byte(pattern, start + i);
    for (size_t done = 8; done < size; done *= 2)
        memcpy(to + done, to, dp_min(done, size - done));
}

static bool holds_pattern(const unsigned char *at, size_t start, size_t end, uint64_t pattern)
{
    size_t size = end - start;
    for (size_t i = 0; i < dp_min(size, 8); i++)
        if (at[i] != pattern_byte(pattern, start + i))
            return false;
    return size <= 8 || !memcmp(at, at + 8, size - 8);
}

/* Takes the paint off a piece; with `keep`, after writing it into the bytes. */
static void strip(const piece *p, bool keep)
{
    sim_physical *physical = p->physical;
    for (size_t i = physical->paints.count; i--;) {
        sim_paint paint = physical->paints.items[i];
        size_t start = dp_max(paint.start, p->start), end = dp_min(paint.end, p->end);
        if (start >= end)
            continue;
        if (keep)
            write_pattern(physical->bytes + start, start, end, paint.pattern);
        physical->paints.items[i] = physical->paints.items[--physical->paints.count];
        if (paint.start < start)
            SIM_PUSH(&physical->paints, (sim_paint){paint.start, start, paint.pattern});
        if (end < paint.end)
            SIM_PUSH(&physical->paints, (sim_paint){end, paint.end, paint.pattern});
    }
}

/* The piece's real bytes, or NULL. */
static unsigned char *bytes_of(const piece *p)
{
    sim_physical *physical = p->physical;
    if (!p->mapping && physical == &host)
        return (unsigned char *)p->start;
    if (!physical->bytes) {
        void *bytes = mmap(NULL, physical->size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (bytes == MAP_FAILED) {
            (void)dp_sim_fault("the host has no memory left for the simulation");
            return NULL;
        }
        physical->bytes = bytes;
    }
    strip(p, true);
    return physical->bytes + p->start;
}

static void fill(const piece *p, uint64_t pattern)
{
    strip(p, false);
    if (p->mapping && p->physical->fd < 0)
        SIM_PUSH(&p->physical->paints, (sim_paint){p->start, p->end, pattern});
    else
        write_pattern(bytes_of(p), p->start, p->end, pattern);
}

static bool check(const piece *p, uint64_t pattern)
{
    size_t painted = 0;
    for (size_t i = 0; i < p->physical->paints.count; i++) {
        sim_paint paint = p->physical->paints.items[i];
        size_t overlap = dp_excess(dp_min(paint.end, p->end), dp_max(paint.start, p->start));
        if (overlap >= 8 && paint.pattern != pattern)
            return false;
        painted += paint.pattern == pattern ? overlap : 0;
    }
    if (painted == p->end - p->start)
        return true;
    const unsigned char *bytes = bytes_of(p);
    return bytes && holds_pattern(bytes, p->start, p->end, pattern);
}

/* Copies as much as lies in one piece on both sides, and shortens `to` to that. */
static bool copy(piece *to, uintptr_t source)
{
    piece from;
    if (!find_piece(source, to->end - to->start, &from))
        return false;
    to->end = to->start + (from.end - from.start);
    const unsigned char *in = bytes_of(&from);
    unsigned char *out = bytes_of(to);
    if (in && out)
        memmove(out, in, to->end - to->start);
    return in && out;
}

void dp_sim_run(const sim_work *work)
{
    piece p;
    for (size_t done = 0;
         done < work->size && find_piece(work->address + done, work->size - done, &p);
         done += p.end - p.start) {
        if (work->kind == SIM_FILL) {
            fill(&p, work->pattern);
        } else if (work->kind == SIM_CHECK && !check(&p, work->pattern)) {
            (void)dp_sim_fault("the block at %#zx does not hold the bytes that were written to it",
                               work->address);
            return;
        } else if (work->kind == SIM_COPY && !copy(&p, work->source + done)) {
            return;
        }
    }
}

devpool_status dp_sim_share_bytes(sim_physical *physical)
{
    if (physical->fd >= 0)
        return DEVPOOL_OK;
    void *shared = MAP_FAILED;
    int fd = memfd_create("devpool-sim", MFD_CLOEXEC);
    if (fd >= 0 && ftruncate(fd, (off_t)physical->size) == 0)
        shared = mmap(NULL, physical->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED) {
        dp_set_error("simulated memory cannot be shared: %m");
        if (fd >= 0)
            close(fd);
        return DEVPOOL_ERROR_SYSTEM;
    }
    if (physical->bytes) {
        memcpy(shared, physical->bytes, physical->size);
        munmap(physical->bytes, physical->size);
    }
    physical->bytes = shared;
    physical->fd = fd;
    strip(&(piece){physical, NULL, 0, physical->size}, true);
    return DEVPOOL_OK;
}
