/* A snapshot, through all that `devpool report` and `devpool leaks` do with one. */
#include "fuzz.h"
#include "report/model.h"
#include "snapshot/read.h"
#include <stdlib.h>

/* Linked with --wrap, so that made-up paths open none of the machine's files. */
void *__wrap_dwfl_begin(const void *callbacks);
void *__wrap_dwfl_begin(const void *callbacks)
{
    (void)callbacks;
    return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *path = fuzz_file(data, size);
    json_t *model = model_new(path);
    snapshot s;
    snapshot_is_likely(path);
    if (snapshot_read(path, &s) == DEVPOOL_OK) {
        model_of_snapshot(model, &s);
        snapshot_destroy(&s);
        char *text = json_dumps(model, JSON_ENSURE_ASCII);
        REQUIRE(text);
        free(text);
    } else {
        fuzz_check_error();
    }
    json_decref(model);
    return 0;
}
