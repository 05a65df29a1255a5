/* Processes under --swap on the simulated card, which share a group's limit and do as they are
 * told. Start them before the case's first devpool call. They end with the case. */
#ifndef TESTS_SWAP_MEMBER_H
#define TESTS_SWAP_MEMBER_H

#include "limit/peer.h"

typedef enum task {
    GROW,    /* allocates a block and fills it */
    TOUCH,   /* checks all its blocks */
    WORK,    /* keeps doing that until the next order */
    RELEASE, /* frees them */
    STALL,   /* queues work that does not end */
    CAPTURE, /* opens a capture */
    FINISH,  /* ends either */
    EXPORT,  /* its last block */
    LOOK,    /* makes no call on the card */
    ORDER_SLEEP,
    ORDER_WAKE
} task;

typedef struct report {
    devpool_status status;
    size_t reserved, away, free_bytes;
    uint64_t rounds, gaps; /* of WORK; the second counts those that found it away */
    char swap[512];        /* as it is published */
    char error[768];
} report;

/* Makes a group with this limit on the card, whose members swap. */
void new_swapping_group(const char *limit);
/* `setting` is "NAME=value", or NULL. */
peer start_member(const char *setting);

void order(const peer *member, task what, size_t size);
report await_report(const peer *member);
/* False if there is none within that time. */
bool has_report(const peer *member, int milliseconds);
/* Orders, waits, and fails the case unless that went well. */
report have(const peer *member, task what, size_t size);

#endif
