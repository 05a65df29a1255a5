/* RMM's CSV log. Time is the time of day and wraps at midnight, so only the order of rows counts.
 */
#include "io/number.h"
#include "io/table.h"
#include "trace/builder.h"
#include <devpool/context.h>
#include <string.h>

#define PROGRESS_ROWS 65536

enum {
    THREAD,
    TIME,
    ACTION,
    POINTER,
    SIZE,
    STREAM,
    COLUMN_COUNT
};

static const table_column columns[COLUMN_COUNT] = {
    [THREAD] = {"Thread", true},    [TIME] = {"Time", true},  [ACTION] = {"Action", false},
    [POINTER] = {"Pointer", false}, [SIZE] = {"Size", false}, [STREAM] = {"Stream", false},
};

static const char *mistaken_for(slice line)
{
    static const char banner[] = "RMM LOG BEGIN";
    if (!memmem(line.text, line.length, banner, sizeof banner - 1))
        return NULL;
    return "RMM's debug log (rmm_log.txt), which does not list allocations. Record them with "
           "rmm.enable_logging(log_file_name=...) or a logging_resource_adaptor, and replay that "
           "CSV file";
}

static const table_format rmm_log = {"an RMM log", columns, COLUMN_COUNT, mistaken_for};

static devpool_status read_handle(const table *t, const slice *cells, int column, uint64_t *value)
{
    *value = 0;
    slice cell = cells[column];
    if (parse_hex(cell.text, cell.length, value) ||
        (cell.length == 5 && strncasecmp(cell.text, "(nil)", 5) == 0))
        return DEVPOOL_OK;
    return table_bad_cell(t, column, "is not a hexadecimal number of up to 64 bits");
}

static devpool_status read_number(const table *t, const slice *cells, int column, uint64_t *value)
{
    slice cell = cells[column];
    if (parse_decimal(cell.text, cell.length, value))
        return DEVPOOL_OK;
    /* pandas writes 1024.0 once a column has had a gap. But 1.000 may mean a thousand. */
    for (size_t tail = 2; tail <= 3 && tail < cell.length; tail++)
        if (memcmp(cell.text + cell.length - tail, ".00", tail) == 0 &&
            parse_decimal(cell.text, cell.length - tail, value))
            return DEVPOOL_OK;
    return table_bad_cell(t, column, "is not a whole number below 2^64 in plain digits");
}

static devpool_status add_row(const table *t, const slice *cells, trace_builder *builder)
{
    bool allocates = cell_is(cells[ACTION], "allocate");
    bool is_refusal = !allocates && cell_is(cells[ACTION], "allocate failure");
    if (!allocates && !is_refusal && !cell_is(cells[ACTION], "free"))
        return table_bad_cell(t, ACTION, "is not allocate, free or allocate failure");

    trace_call call = {0};
    if (is_refusal) {
        /* A refusal without a readable size is only counted. */
        read_number(t, cells, SIZE, &call.size);
        read_handle(t, cells, STREAM, &call.stream);
    } else {
        DP_TRY(read_handle(t, cells, POINTER, &call.pointer));
        DP_TRY(read_number(t, cells, SIZE, &call.size));
        DP_TRY(read_handle(t, cells, STREAM, &call.stream));
    }
    if (call.stream == (uintptr_t)DEVPOOL_STREAM_PER_THREAD && cells[THREAD].length)
        DP_TRY(read_number(t, cells, THREAD, &call.thread));

    devpool_status status = is_refusal  ? trace_add_refusal(builder, &call)
                            : allocates ? trace_add_allocation(builder, &call)
                                        : trace_add_free(builder, &call);
    if (status != DEVPOOL_OK)
        table_set_error(t, "%s", devpool_last_error());
    return status;
}

static devpool_status add_rows(table *t, trace_builder *builder, void (*on_progress)(uint64_t))
{
    const lines *reader = table_lines(t);
    for (uint64_t rows = 0;; rows++) {
        if (on_progress && rows % PROGRESS_ROWS == 0)
            on_progress(reader->number);
        const slice *cells;
        devpool_status status = table_next(t, &cells);
        bool cut_short = input_cut_short(reader->in);
        /* What is left of a row that is known to be cut may parse, and still be wrong. */
        if (status == DEVPOOL_OK && cut_short && (!cells || reader->unterminated))
            break;
        if (status == DEVPOOL_OK && !cells)
            return DEVPOOL_OK;
        if (status == DEVPOOL_OK)
            status = add_row(t, cells, builder);
        if (status == DEVPOOL_ERROR_INVALID && table_row_looks_cut(t))
            break;
        DP_TRY(status);
    }
    builder->made.truncated_at = reader->number + !reader->unterminated;
    return DEVPOOL_OK;
}

devpool_status trace_read_rmm(const char *path, void (*on_progress)(uint64_t line), trace *loaded)
{
    table *t;
    DP_TRY(table_open(path, &rmm_log, &t));
    trace_builder builder = {0};
    devpool_status status = add_rows(t, &builder, on_progress);
    if (status == DEVPOOL_OK && builder.made.allocations == 0)
        status = dp_fail(DEVPOOL_ERROR_INVALID,
                         "%s holds no successful allocation; was the log flushed?",
                         input_name(table_lines(t)->in));
    if (status == DEVPOOL_OK)
        status = trace_finish(&builder, loaded);
    trace_builder_destroy(&builder);
    table_close(t);
    return status;
}
