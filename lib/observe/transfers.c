#include "observe/transfers.h"

#include <stdatomic.h>

/* Devices are never destroyed, so a tally is claimed once and for good. */
#define TALLIES 256

typedef struct tally {
    _Atomic(const dp_device *) device;
    atomic_uint_least64_t count[DP_TRANSFER_KINDS], bytes[DP_TRANSFER_KINDS];
} tally;

static tally tallies[TALLIES];

static tally *tally_of(const dp_device *device, bool claim)
{
    for (tally *t = tallies; t < tallies + TALLIES; t++) {
        const dp_device *owner = t->device;
        if (!owner && (!claim || atomic_compare_exchange_strong(&t->device, &owner, device)))
            return claim ? t : NULL;
        if (owner == device)
            return t;
    }
    return NULL;
}

void dp_transfer_count(const dp_device *device, dp_transfer_kind kind, size_t bytes)
{
    tally *t = tally_of(device, true);
    if (!t)
        return;
    atomic_fetch_add_explicit(&t->count[kind], 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&t->bytes[kind], bytes, memory_order_relaxed);
}

dp_transfers dp_transfers_read(const dp_device *device)
{
    const tally *t = tally_of(device, false);
    if (!t)
        return (dp_transfers){0};
    return (dp_transfers){.uploads = t->count[DP_UPLOAD],
                          .uploaded_bytes = t->bytes[DP_UPLOAD],
                          .downloads = t->count[DP_DOWNLOAD],
                          .downloaded_bytes = t->bytes[DP_DOWNLOAD],
                          .peer_copies = t->count[DP_PEER_COPY],
                          .peer_bytes = t->bytes[DP_PEER_COPY],
                          .spills = t->count[DP_SPILL],
                          .spilled_bytes = t->bytes[DP_SPILL]};
}
