/* Carrying out `devpool limit` and `devpool trim`, on the library's own thread. */
#ifndef DP_OBSERVE_ORDERS_H
#define DP_OBSERVE_ORDERS_H

#include "observe/publish.h"

/* Adds what it gave back to `released`. Errors: INVALID, UNSUPPORTED. */
devpool_status dp_order_obey(const dp_order *order, size_t *released);

/* Orders to sleep and to wake are passed on to `obey`. */
void dp_orders_to_move_go_to(devpool_status (*obey)(const dp_order *order, size_t *moved));

#endif
