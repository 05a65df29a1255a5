/* Addresses for views. To save a driver call for each, views are placed one after another in
 * reservations, which go with their last view. */
#include "core/lock.h"
#include "share/mapped.h"
#include <stdlib.h>

#define LARGEST_SPARE DP_GIB

struct dp_reservation {
    char *start;
    size_t size, used, views;
};

DP_FORK_SAFE_MUTEX(reservations_lock, DP_LAYER_ABOVE_POOL);
static dp_reservation *newest[2]; /* for simulated and for real cards */
static size_t bytes_in_views;

static dp_reservation **newest_for(const dp_share_view *view)
{
    return &newest[view->device->runtime == &dp_gpu_runtime];
}

/* It has room for as much again as is in use. */
static devpool_status reserve(const dp_share_view *view, dp_reservation **out)
{
    const dp_runtime *runtime = view->device->runtime;
    dp_reservation *reservation = calloc(1, sizeof *reservation);
    void *start;
    if (!reservation)
        return dp_fail_metadata();
    reservation->size = view->size * (1 + dp_min(bytes_in_views, LARGEST_SPARE) / view->size);
    devpool_status status = runtime->address_reserve(reservation->size, &start);
    if (status != DEVPOOL_OK && reservation->size > view->size)
        status = runtime->address_reserve(reservation->size = view->size, &start);
    if (status != DEVPOOL_OK) {
        free(reservation);
        return status;
    }
    reservation->start = start;
    *out = reservation;
    return DEVPOOL_OK;
}

devpool_status dp_view_place(dp_share_view *view)
{
    DP_LOCK_UNTIL_END(&reservations_lock);
    dp_reservation **reservation = newest_for(view);
    if (!*reservation || (*reservation)->size - (*reservation)->used < view->size)
        DP_TRY(reserve(view, reservation));
    view->reservation = *reservation;
    view->base = view->reservation->start + view->reservation->used;
    view->reservation->used += view->size;
    view->reservation->views++;
    bytes_in_views += view->size;
    return DEVPOOL_OK;
}

devpool_status dp_view_unplace(dp_share_view *view)
{
    DP_LOCK_UNTIL_END(&reservations_lock);
    dp_reservation *reservation = view->reservation;
    if (reservation->views == 1)
        DP_TRY(view->device->runtime->address_free(reservation->start, reservation->size));
    bytes_in_views -= view->size;
    if (--reservation->views)
        return DEVPOOL_OK;
    if (*newest_for(view) == reservation)
        *newest_for(view) = NULL;
    free(reservation);
    return DEVPOOL_OK;
}
