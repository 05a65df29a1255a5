/* Counts of the copies and spills that buffers make, for each device. Thread-safe and lock-free. */
#ifndef DP_OBSERVE_TRANSFERS_H
#define DP_OBSERVE_TRANSFERS_H

#include "ctx/device/device.h"

/* Only `spills` and `spilled_bytes` tell a spill apart: the copy that it makes is a copy too. */
typedef struct dp_transfers {
    uint64_t uploads, uploaded_bytes;     /* from the host to the device */
    uint64_t downloads, downloaded_bytes; /* from the device to the host */
    uint64_t peer_copies, peer_bytes;     /* to the device, from a device */
    uint64_t spills, spilled_bytes;       /* device memory given up under pressure */
} dp_transfers;

typedef enum dp_transfer_kind {
    DP_UPLOAD,
    DP_DOWNLOAD,
    DP_PEER_COPY,
    DP_SPILL,
    DP_TRANSFER_KINDS
} dp_transfer_kind;

void dp_transfer_count(const dp_device *device, dp_transfer_kind kind, size_t bytes);

/* The totals since the process began. */
dp_transfers dp_transfers_read(const dp_device *device);

#endif
