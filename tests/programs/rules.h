/* The rules that keep PyTorch's programs right, and a device that can break any one of them. */
#ifndef TESTS_PROGRAMS_RULES_H
#define TESTS_PROGRAMS_RULES_H

#include <devpool/context.h>

/* Takes a rule out, by its name in test_generated.py, and gives the name of the device to use.
 * NULL if there is no such rule. */
const char *rules_without(const char *rule);

/* For the rules that the adapter keeps, not the pool. */
bool rule_holds(const char *rule);

/* The device is told what the pool is about to be asked, to break a rule as a pool would. */
void rules_note_allocation(devpool_stream stream);
void rules_note_free(devpool_stream owner);

#endif
