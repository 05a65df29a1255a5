/* A census, and the totals of the event logs, in Prometheus's text format. */
#ifndef TOOLS_SERVICE_PROMETHEUS_H
#define TOOLS_SERVICE_PROMETHEUS_H

#include "cli/json.h"

void prometheus_print(const json_t *report, FILE *to);

#endif
