#include "plan/csv.h"
#include "core/size.h"
#include "core/text.h"
#include "io/number.h"
#include "io/table.h"
#include <csv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* As far down as a table looks for its header. */
#define MAX_HEADER_LINE 101

enum {
    ID,
    LOWER,
    UPPER,
    SIZE,
    ALIGNMENT,
    GAPS,
    OFFSET,
    COLUMN_COUNT
};

static bool is_separator(char c)
{
    return c == ',' || c == ';' || c == '\t' || c == '|';
}

/* The first of `names`, which end with NULL, that is a whole field of the line. */
static const char *find_name(slice line, const char *const *names)
{
    for (; *names; names++)
        for (size_t start = 0, end = 0; start < line.length; start = ++end) {
            while (end < line.length && !is_separator(line.text[end]))
                end++;
            slice field = {line.text + start, end - start};
            while (field.length && strchr(" \"\xc2\xa0", field.text[0]))
                field = (slice){field.text + 1, field.length - 1};
            while (field.length && strchr(" \"\xc2\xa0", field.text[field.length - 1]))
                field.length--;
            if (cell_is(field, *names))
                return *names;
        }
    return NULL;
}

#define FIND_NAME(line, ...) find_name(line, (const char *const[]){__VA_ARGS__, NULL})

static void look_for_header(slice line, plan_header *header)
{
    static const char debug_log[] = "RMM LOG BEGIN";
    const char *id = FIND_NAME(line, "id", "buffer id", "buffer");
    const char *lower = FIND_NAME(line, "lower", "begin", "start");
    const char *upper = FIND_NAME(line, "upper", "end");
    if (lower && upper)
        *header = (plan_header){.id = id ? id : "id",
                                .lower = lower,
                                .upper = upper,
                                .is_csv = id && FIND_NAME(line, "size")};
    else
        header->is_trace = (FIND_NAME(line, "action") && FIND_NAME(line, "pointer")) ||
                           memmem(line.text, line.length, debug_log, sizeof debug_log - 1);
}

static bool could_be_row(slice comment)
{
    size_t numbers = 0;
    for (size_t i = 1; i < comment.length; i++)
        numbers += is_separator(comment.text[i - 1]) && dp_is_digit(comment.text[i]);
    return numbers >= 3;
}

plan_header plan_find_header(const char *path)
{
    plan_header header = {.id = "id", .lower = "lower", .upper = "upper"};
    lines reader;
    slice line;
    devpool_status status = lines_open(&reader, path);
    while (status == DEVPOOL_OK && !header.is_trace && !header.hidden_row_at &&
           reader.number < (header.is_csv ? DEVPOOL_PLAN_MAX_BUFFERS : MAX_HEADER_LINE) &&
           (status = lines_next(&reader, &line)) == DEVPOOL_OK && line.text) {
        if (!header.is_csv)
            look_for_header(line, &header);
        else if (line.length && line.text[0] == '#' && could_be_row(line))
            header.hidden_row_at = reader.number;
    }
    lines_close(&reader);
    return header;
}

/* pandas writes 1024.0 once a column has had a gap. But 1.000 may mean a thousand. */
static slice without_point(slice cell)
{
    for (size_t tail = 2; tail <= 3 && tail < cell.length; tail++)
        if (memcmp(cell.text + cell.length - tail, ".00", tail) == 0)
            return (slice){cell.text, cell.length - tail};
    return cell;
}

static devpool_status read_time(const table *t, const slice *cells, int column, int64_t *time)
{
    slice cell = without_point(cells[column]);
    size_t sign = cell.length && (cell.text[0] == '-' || cell.text[0] == '+');
    uint64_t magnitude;
    if (!parse_decimal(cell.text + sign, cell.length - sign, &magnitude) || magnitude >= INT64_MAX)
        return table_bad_cell(t, column, "is not a whole number of up to 63 bits in plain digits");
    *time = cell.text[0] == '-' ? -(int64_t)magnitude : (int64_t)magnitude;
    return DEVPOOL_OK;
}

static devpool_status read_bytes(const table *t, const slice *cells, int column, size_t *bytes)
{
    slice cell = without_point(cells[column]);
    size_t digits = 0;
    while (digits < cell.length && dp_is_digit(cell.text[digits]))
        digits++;
    uint64_t number;
    if (digits && digits == cell.length) {
        if (!parse_decimal(cell.text, cell.length, &number) || number > DEVPOOL_PLAN_MAX_BYTES)
            return table_bad_cell(t, column, "overflows: the most is 2^62");
        *bytes = number;
        return DEVPOOL_OK;
    }
    char text[64] = "";
    dp_size size;
    if (digits && cell.length < sizeof text && !memchr(cell.text, '\0', cell.length))
        memcpy(text, cell.text, cell.length);
    if (!strpbrk(text, "bkmgtpBKMGTP") || dp_size_parse(text, &size))
        return table_bad_cell(t, column,
                              cell.length && cell.text[0] == '-'
                                  ? "is negative"
                                  : "is not a number of bytes below 2^62, such as 4096 or 4 KiB");
    *bytes = size.bytes;
    return DEVPOOL_OK;
}

static devpool_status check_id(const table *t, const slice *cells)
{
    char text[PLAN_MAX_ID_BYTES + 1] = "";
    slice id = cells[ID];
    if (!id.length || id.length > PLAN_MAX_ID_BYTES)
        return table_bad_cell(t, ID, "is longer than 1024 bytes");
    memcpy(text, id.text, id.length);
    dp_make_printable(text);
    if (strlen(text) != id.length || memcmp(text, id.text, id.length) != 0)
        return table_bad_cell(t, ID, "holds a control character");
    return DEVPOOL_OK;
}

static devpool_status read_row(const table *t, const slice *cells, bool end_is_inside,
                               const plan_reading *how, plan_file *file)
{
    devpool_plan_buffer buffer = {.alignment = how->alignment};
    size_t offset = 0;
    DP_TRY(check_id(t, cells));
    DP_TRY(read_time(t, cells, LOWER, &buffer.lower));
    DP_TRY(read_time(t, cells, UPPER, &buffer.upper));
    DP_TRY(read_bytes(t, cells, SIZE, &buffer.size));
    if (cells[ALIGNMENT].length)
        DP_TRY(read_bytes(t, cells, ALIGNMENT, &buffer.alignment));
    if (buffer.upper < buffer.lower)
        return table_fail(t, "the lifetime is reversed: it goes from %" PRId64 " to %" PRId64,
                          buffer.lower, buffer.upper);
    if (end_is_inside && ++buffer.upper == INT64_MAX)
        return table_bad_cell(t, UPPER, "is too large");
    bool has_offset = cells[OFFSET].length && (how->needs_offsets || cells[OFFSET].text[0] != '-');
    if (has_offset)
        DP_TRY(read_bytes(t, cells, OFFSET, &offset));
    else if (how->needs_offsets)
        return table_fail(t, "there is no offset to check");

    devpool_status status =
        plan_file_add(file, cells[ID].text, cells[ID].length, table_lines(t)->number, buffer);
    if (status != DEVPOOL_OK) {
        table_set_error(t, "%s", devpool_last_error());
        return status;
    }
    file->offsets[file->count - 1] = offset;
    file->offset_rows += has_offset;
    file->has_gaps |= cells[GAPS].length > 0;
    return DEVPOOL_OK;
}

static int by_id(const void *left, const void *right, void *ids)
{
    const plan_row *a = left, *b = right;
    int order = strcmp((char *)ids + a->id, (char *)ids + b->id);
    return order ? order : (a->line > b->line) - (a->line < b->line);
}

/* Names the first line that repeats an id. */
static devpool_status check_unique(const plan_file *file, const char *name)
{
    plan_row *sorted = calloc(file->count + 1, sizeof *sorted);
    if (!sorted)
        return dp_fail_metadata();
    for (size_t i = 0; i < file->count; i++)
        sorted[i] = file->rows[i];
    qsort_r(sorted, file->count, sizeof *sorted, by_id, file->ids);
    const plan_row *repeat = NULL;
    for (const plan_row *row = sorted + 1; row < sorted + file->count; row++)
        if ((!repeat || row->line < repeat->line) &&
            strcmp(file->ids + row->id, file->ids + row[-1].id) == 0)
            repeat = row;
    if (repeat)
        dp_set_error("%s, line %" PRIu64 ": duplicate id '%.100s', first on line %" PRIu64, name,
                     repeat->line, file->ids + repeat->id, repeat[-1].line);
    bool unique = !repeat;
    free(sorted);
    return unique ? DEVPOOL_OK : DEVPOOL_ERROR_INVALID;
}

static devpool_status read_rows(table *t, const plan_header *header, const plan_reading *how,
                                plan_file *file)
{
    const input *in = table_lines(t)->in;
    bool end_is_inside = strcmp(header->upper, "end") == 0;
    devpool_status status;
    const slice *cells;
    while ((status = table_next(t, &cells)) == DEVPOOL_OK && cells &&
           (status = read_row(t, cells, end_is_inside, how, file)) == DEVPOOL_OK)
        continue;
    if (input_cut_short(in))
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s: its compressed data is cut short",
                       input_name(in));
    DP_TRY(status);
    return check_unique(file, input_name(in));
}

devpool_status plan_read_csv(const char *path, const plan_header *header, const plan_reading *how,
                             plan_file *file)
{
    const table_column columns[COLUMN_COUNT] = {
        [ID] = {header->id, false},        [LOWER] = {header->lower, false},
        [UPPER] = {header->upper, false},  [SIZE] = {"size", false},
        [ALIGNMENT] = {"alignment", true}, [GAPS] = {"gaps", true},
        [OFFSET] = {"offset", true},
    };
    const table_format format = {"a trace or a list of buffers", columns, COLUMN_COUNT, NULL};
    table *t;
    DP_TRY(table_open(path, &format, &t));
    devpool_status status = read_rows(t, header, how, file);
    table_close(t);
    return status;
}

/* MiniMalloc knows no quotes, so only an id that needs them gets them. */
static void print_id(FILE *to, const char *id)
{
    if (id[0] == '#' || strpbrk(id, ",\"") || strncmp(id, "\xef\xbb\xbf", 3) == 0)
        csv_fwrite(to, id, strlen(id));
    else
        fputs(id, to);
}

devpool_status plan_file_print(FILE *to, const void *arg)
{
    const plan_file *file = arg;
    bool aligned = false;
    for (size_t i = 0; i < file->count; i++)
        aligned |= file->buffers[i].alignment > 1;
    fprintf(to, "id,lower,upper,size,%soffset\n", aligned ? "alignment," : "");
    for (size_t i = 0; i < file->count; i++) {
        const devpool_plan_buffer *buffer = &file->buffers[i];
        print_id(to, plan_id(file, i));
        fprintf(to, ",%" PRId64 ",%" PRId64 ",%zu", buffer->lower, buffer->upper, buffer->size);
        if (aligned)
            fprintf(to, ",%zu", dp_max(buffer->alignment, 1));
        fprintf(to, ",%zu\n", file->offsets[i]);
    }
    return DEVPOOL_OK;
}
