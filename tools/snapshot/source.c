#include "snapshot/source.h"
#include "service/steer.h"
#include <string.h>
#include <unistd.h>

#define PATIENCE_MS 60000
/* An id is "4071.9f3c01aa". */
#define ID_DIGITS 8

bool snapshot_source_is_process(const char *operand)
{
    const char *rest = operand + strspn(operand, "0123456789");
    bool is_id =
        *rest == '.' && strspn(rest + 1, "0123456789abcdef") == ID_DIGITS && !rest[1 + ID_DIGITS];
    return rest > operand && (!*rest || is_id) && access(operand, F_OK) != 0;
}

devpool_status snapshot_source_read(const char *operand, snapshot *read)
{
    char *text;
    if (!snapshot_source_is_process(operand))
        return snapshot_read(operand, read);
    DP_TRY(steer_snapshot(operand, PATIENCE_MS, &text));
    return snapshot_parse(operand, text, strlen(text), read);
}
