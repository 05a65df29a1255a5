/* Other allocators, behind devpool's calls. They are plug-ins, so that the worker runs without
 * their libraries. A peer has one pool at a time, and its statistics give only
 * peak_reserved_bytes and limit_bytes. */
#ifndef BENCH_PEERS_PEER_H
#define BENCH_PEERS_PEER_H

#include "replay/allocator.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Starts the named peer on a card. Returns NULL, or why it cannot. */
typedef const char *peer_open_function(const char *name, int gpu, allocator *calls);
DEVPOOL_API peer_open_function peer_open;

#ifdef __cplusplus
}
#endif
#endif
