/* One order's way to one process, and its answer's way back. Deadlines are by dp_now_us, and `pid`
 * is a pid or an id. */
#ifndef TOOLS_SERVICE_ORDER_H
#define TOOLS_SERVICE_ORDER_H

#include "cli/json.h"
#include "observe/publish.h"

#define ORDER_POLL_US 2000

devpool_status order_open(const char *pid, dp_shared_file *file);

/* Gives the order its id. Other commands are kept out until the file is closed. */
devpool_status order_post(const char *pid, const dp_shared_file *file, dp_order *order,
                          uint64_t deadline);

/* Gives the statistics that hold the answer, or fails as the answer says. With `watched`, the
 * process's entry in a census, it shows progress, and gives up early if the process is stopped. */
devpool_status order_await(const char *pid, const dp_shared_file *file, const dp_order *order,
                           uint64_t deadline, json_t *watched, json_t **record);

#endif
