/* The files in DEVPOOL_DIR, in a directory of this program's own. The first byte says what the rest
 * is: 's' the statistics that a process publishes and 'o' an order to it, both under a good
 * checksum; anything else, the bytes of a process's file and of a group's. */
#include "core/lock.h"
#include "fuzz.h"
#include "limit/ledger.h"
#include "observe/orders.h"
#include "service/census.h"
#include "service/prometheus.h"
#include "service/tables.h"
#include "view/selection.h"
#include <devpool/devpool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char directory[] = "/tmp/devpool-fuzz-XXXXXX", names[2][DP_SHARED_FILE_NAME_MAX];
static dp_shared_file files[2];
static int lifeline[2];

/* Linked with --wrap, so that nobody waits for the process, which never answers. */
uint64_t __wrap_dp_now_us(void);
void __wrap_dp_sleep_us(long microseconds);

uint64_t __wrap_dp_now_us(void)
{
    static uint64_t now;
    return now += 1000000;
}

void __wrap_dp_sleep_us(long microseconds)
{
    (void)microseconds;
}

static devpool_status take_seat(const dp_shared_file *file, void *arg)
{
    (void)arg;
    return dp_shared_file_lock(file, 0, 1) ? DEVPOOL_OK : DEVPOOL_ERROR_BUSY;
}

/* The files count as living while another process has locks in them. It ends with this one. */
static void hold_files(int ready)
{
    char byte = 0;
    close(lifeline[1]);
    for (int i = 0; i < 2; i++)
        REQUIRE(dp_shared_file_join(names[i], take_seat, NULL, &files[i]) == DEVPOOL_OK);
    REQUIRE(write(ready, &byte, 1) == 1 && read(lifeline[0], &byte, 1) == 0);
    for (int i = 0; i < 2; i++)
        dp_shared_file_remove(&files[i], names[i]);
    _exit(rmdir(directory));
}

static void let_go(void)
{
    close(lifeline[1]);
    wait(NULL);
}

static void set_up(void)
{
    int ready[2];
    char byte;
    void *block;
    REQUIRE(mkdtemp(directory) && !pipe(ready) && !pipe(lifeline));
    setenv("DEVPOOL_DIR", directory, 1);
    setenv("DEVPOOL_PUBLISH", "off", 1);
    setenv("DEVPOOL_RUNTIME", "sim", 1);
    dp_shared_file_name(names[0], DP_PROCESS_KIND, "1.0");
    dp_shared_file_name(names[1], DP_LEDGER_KIND, "host.team");
    if (fork() == 0)
        hold_files(ready[1]);
    close(ready[1]);
    REQUIRE(read(ready[0], &byte, 1) == 1 && !atexit(let_go));
    for (int i = 0; i < 2; i++)
        REQUIRE(dp_shared_file_open(names[i], &files[i]) == DEVPOOL_OK);
    REQUIRE(!devpool_malloc(&block, 100) && !devpool_malloc_host(&block, 100));
}

static void obey(const uint8_t *data, size_t size)
{
    dp_order order = {0};
    size_t released = 0;
    memcpy(&order, data, dp_min(size, sizeof order));
    if (dp_order_obey(&order, &released) != DEVPOOL_OK)
        fuzz_check_error();
}

/* Whatever was published, nothing reaches a terminal or a scraper as a control character. */
static void show(void)
{
    json_t *report;
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    REQUIRE(out && census_take(NULL, &report) == DEVPOOL_OK);
    json_t *shown = selection_apply(&(selection){0}, report);
    for (size_t width = 0; width <= 80; width += 40)
        tables_print(shown, &(table_style){.buckets = true, .width = width}, out);
    json_decref(shown);
    prometheus_print(report, out);
    json_write(report, 0, out);
    REQUIRE(!fclose(out) && !memchr(text, '\33', length) && !memchr(text, '\r', length));
    free(text);
    json_decref(report);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!files[0].is_open)
        set_up();
    if (!size--)
        return 0;
    uint8_t kind = *data++;
    if (kind == 'o') {
        obey(data, size);
        return 0;
    }
    for (int i = 0; i < 2; i++) {
        REQUIRE(!ftruncate(files[i].fd, 0));
        REQUIRE(kind == 's' ? dp_shared_file_write_header(&files[i]) &&
                                  dp_record_write(&files[i], DP_STATS_AT, data, size)
                            : pwrite(files[i].fd, data, size, 0) == (ssize_t)size);
    }
    dp_order order;
    if (dp_record_read_exactly(&files[0], DP_ORDER_AT, &order, sizeof order))
        obey((const uint8_t *)&order, sizeof order);
    show();
    return 0;
}
