/* The variables of libnd4j, MXNet and HAMi, put into the words of devpool's options. */
#ifndef DP_CORE_FOREIGN_H
#define DP_CORE_FOREIGN_H

#include "core/options.h"

typedef struct dp_setting {
    char source[48];   /* the variable */
    const char *text;  /* as the option would be written; with an error, as the variable was */
    const char *error; /* or NULL */
    const char *takes;
    char buffer[24];
} dp_setting;

/* Whether another program's variable gives the option a value. `gpu` is -1 unless the option is
 * numbered. */
bool dp_foreign_setting(dp_option_id id, int gpu, dp_setting *setting);

#endif
