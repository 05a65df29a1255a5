#include "io/table.h"
#include "core/size.h"
#include <csv.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_TITLE_LINES 100
#define MAX_FIELDS 256
#define SEPARATORS ",;\t|"

struct table {
    const table_format *format;
    lines reader;
    uint64_t row_line;
    char separator;
    int position[TABLE_MAX_COLUMNS]; /* of each column among the fields, or -1 */
    size_t header_fields;
    slice cells[TABLE_MAX_COLUMNS];

    /* The row in hand. Fields past the last slot are only counted. */
    slice fields[MAX_FIELDS];
    size_t field_count;

    /* For rows with quotes, whose fields are copied. */
    struct csv_parser parser;
    bool row_ended;
    size_t unquoted_size;
    char unquoted[MAX_LINE_BYTES];
};

void table_set_error(const table *t, const char *format, ...)
{
    char text[DP_MESSAGE_MAX];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    dp_set_error("%s, line %" PRIu64 ": %s", input_name(t->reader.in), t->row_line, text);
}

devpool_status table_bad_cell(const table *t, int column, const char *complaint)
{
    const char *name = t->format->columns[column].name;
    slice cell = t->cells[column];
    if (!cell.length)
        return table_fail(t, "%s is empty", name);
    char shown[48] = "";
    for (size_t i = 0; i < dp_min(cell.length, sizeof shown - 1); i++)
        shown[i] = (char)(cell.text[i] ? cell.text[i] : '?');
    return table_fail(t, "%s '%s%s' %s", name, shown, cell.length < sizeof shown ? "" : "...",
                      complaint);
}

bool cell_is(slice cell, const char *word)
{
    for (size_t i = 0; i < cell.length; i++) {
        char c = cell.text[i];
        bool same = word[i] == ' ' ? c == ' ' || c == '_' || c == '-'
                                   : word[i] && (c | 0x20) == (word[i] | 0x20);
        if (!same)
            return false;
    }
    return word[cell.length] == '\0';
}

static inline slice trimmed(slice field)
{
    static const char no_break_space[] = "\xc2\xa0";
    while (field.length) {
        const char *last = field.text + field.length - 1;
        if (*field.text == ' ' || *field.text == '\t')
            field = (slice){field.text + 1, field.length - 1};
        else if (*last == ' ' || *last == '\t')
            field.length--;
        else if (field.length > 1 && memcmp(field.text, no_break_space, 2) == 0)
            field = (slice){field.text + 2, field.length - 2};
        else if (field.length > 1 && memcmp(last - 1, no_break_space, 2) == 0)
            field.length -= 2;
        else
            break;
    }
    return field;
}

static inline void add_field(table *t, const char *text, size_t length)
{
    if (t->field_count < MAX_FIELDS)
        t->fields[t->field_count] = trimmed((slice){text, length});
    t->field_count++;
}

static void on_field(void *text, size_t length, void *arg)
{
    table *t = arg;
    char *copy = t->unquoted + t->unquoted_size;
    length = dp_min(length, sizeof t->unquoted - t->unquoted_size);
    if (length)
        memcpy(copy, text, length);
    t->unquoted_size += length;
    add_field(t, copy, length);
}

static void on_row_end(int ending, void *arg)
{
    (void)ending;
    ((table *)arg)->row_ended = true;
}

/* With `may_continue`, a quote left open takes in the lines that follow. */
static devpool_status split_quoted(table *t, slice line, bool may_continue)
{
    t->row_ended = false;
    t->unquoted_size = 0;
    csv_set_delim(&t->parser, (unsigned char)t->separator);
    for (size_t total = 0; line.text && total <= MAX_LINE_BYTES;) {
        total += line.length + 1;
        if (csv_parse(&t->parser, line.text, line.length, on_field, on_row_end, t) != line.length ||
            csv_parse(&t->parser, "\n", 1, on_field, on_row_end, t) != 1)
            return dp_fail_metadata();
        if (t->row_ended)
            return DEVPOOL_OK;
        if (!may_continue)
            break;
        DP_TRY(lines_next(&t->reader, &line));
    }
    csv_fini(&t->parser, NULL, NULL, NULL);
    if (!may_continue)
        return DEVPOOL_OK;
    return table_fail(t, "a quote is never closed");
}

/* libcsv copies byte by byte, so it is kept for the lines that need it. */
static devpool_status split(table *t, slice line, bool may_continue)
{
    t->field_count = 0;
    if (memchr(line.text, '"', line.length))
        return split_quoted(t, line, may_continue);
    const char *end = line.text + line.length;
    const char *at = line.text;
    for (const char *stop; (stop = memchr(at, t->separator, (size_t)(end - at))); at = stop + 1)
        add_field(t, at, (size_t)(stop - at));
    add_field(t, at, (size_t)(end - at));
    return DEVPOOL_OK;
}

static size_t fields_up_to_last_filled(const table *t)
{
    size_t count = dp_min(t->field_count, MAX_FIELDS);
    while (count && !t->fields[count - 1].length)
        count--;
    return count;
}

/* How well the row in hand does as the header. */
typedef struct header_match {
    int found;
    const char *missing;
    const char *repeated;
    uint64_t line;
} header_match;

static header_match match_header(table *t)
{
    header_match match = {.line = t->row_line};
    for (int c = 0; c < t->format->column_count; c++) {
        const table_column *column = &t->format->columns[c];
        t->position[c] = -1;
        for (int f = 0; f < (int)dp_min(t->field_count, MAX_FIELDS); f++) {
            if (!cell_is(t->fields[f], column->name))
                continue;
            if (t->position[c] >= 0)
                match.repeated = column->name;
            t->position[c] = f;
        }
        if (t->position[c] >= 0)
            match.found++;
        else if (!column->optional && !match.missing)
            match.missing = column->name;
    }
    return match;
}

static devpool_status no_header(table *t, header_match best)
{
    const char *name = input_name(t->reader.in);
    if (t->reader.number == 0)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s is empty%s", name,
                       input_cut_short(t->reader.in) ? ": its compressed data is cut short" : "");
    t->row_line = best.line;
    if (best.found >= 2)
        return table_fail(t, "the header has no %s column", best.missing);

    char header[256] = "";
    for (int c = 0; c < t->format->column_count; c++) {
        size_t used = strlen(header);
        snprintf(header + used, sizeof header - used, "%s%s", c ? "," : "",
                 t->format->columns[c].name);
    }
    return dp_fail(DEVPOOL_ERROR_INVALID, "%s is not %s: it does not start with the header %s",
                   name, t->format->kind, header);
}

static devpool_status find_header(table *t)
{
    header_match best = {0};
    while (t->reader.number <= MAX_TITLE_LINES) {
        slice line;
        DP_TRY(lines_next(&t->reader, &line));
        if (!line.text)
            break;
        t->row_line = t->reader.number;
        for (const char *separator = SEPARATORS; *separator; separator++) {
            t->separator = *separator;
            DP_TRY(split(t, line, false));
            header_match match = match_header(t);
            if (!match.missing && match.repeated)
                return table_fail(t, "the header has two %s columns", match.repeated);
            if (!match.missing) {
                t->header_fields = t->field_count;
                return DEVPOOL_OK;
            }
            if (match.found > best.found)
                best = match;
        }
        const char *other = t->format->mistaken_for ? t->format->mistaken_for(line) : NULL;
        if (other)
            return dp_fail(DEVPOOL_ERROR_INVALID, "%s is %s", input_name(t->reader.in), other);
    }
    return no_header(t, best);
}

/* libcsv would otherwise take a tab for a blank even when it is the separator. */
static int is_space(unsigned char c)
{
    return c == ' ';
}

devpool_status table_open(const char *path, const table_format *format, table **opened)
{
    table *t = calloc(1, sizeof *t);
    if (!t)
        return dp_fail_metadata();
    t->format = format;
    csv_init(&t->parser, 0);
    csv_set_space_func(&t->parser, is_space);
    devpool_status status = lines_open(&t->reader, path);
    if (status == DEVPOOL_OK)
        status = find_header(t);
    if (status == DEVPOOL_OK)
        *opened = t;
    else
        table_close(t);
    return status;
}

void table_close(table *t)
{
    lines_close(&t->reader);
    csv_free(&t->parser);
    free(t);
}

static devpool_status pick_cells(table *t, size_t filled)
{
    /* Most likely a number with separators in it, which has shifted the cells after it. */
    if (filled > t->header_fields)
        return table_fail(t, "the row has %zu fields, but the header has %zu", filled,
                          t->header_fields);
    for (int c = 0; c < t->format->column_count; c++) {
        if (t->position[c] >= (int)t->field_count)
            return table_fail(t, "the row has %zu of the header's %zu fields, and no %s",
                              t->field_count, t->header_fields, t->format->columns[c].name);
        t->cells[c] = t->position[c] < 0 ? (slice){"", 0} : t->fields[t->position[c]];
    }
    return DEVPOOL_OK;
}

static bool repeats_header(const table *t)
{
    for (int c = 0; c < t->format->column_count; c++)
        if (t->position[c] >= 0 && !cell_is(t->cells[c], t->format->columns[c].name))
            return false;
    return true;
}

/* A row may start with a spreadsheet's error, such as #N/A or #REF!, and must not vanish. */
static bool is_comment(const table *t, slice line)
{
    if (!line.length || line.text[0] != '#')
        return false;
    size_t at = 1;
    while (at < line.length && line.text[at] && strchr("ADEFILMNRUV/0!?", line.text[at]))
        at++;
    return at < 4 || at == line.length || line.text[at] != t->separator;
}

devpool_status table_next(table *t, const slice **cells)
{
    for (;;) {
        slice line;
        DP_TRY(lines_next(&t->reader, &line));
        if (!line.text) {
            *cells = NULL;
            return DEVPOOL_OK;
        }
        t->row_line = t->reader.number;
        if (is_comment(t, line))
            continue;
        DP_TRY(split(t, line, true));
        size_t filled = fields_up_to_last_filled(t);
        if (!filled)
            continue;
        DP_TRY(pick_cells(t, filled));
        if (!repeats_header(t)) {
            *cells = t->cells;
            return DEVPOOL_OK;
        }
    }
}

bool table_row_looks_cut(const table *t)
{
    if (!t->reader.unterminated || t->reader.number != t->row_line)
        return false;
    if (t->field_count != t->header_fields || t->field_count > MAX_FIELDS)
        return t->field_count < t->header_fields;
    /* A file system may leave zeros where the rest should be. */
    slice last = t->fields[t->field_count - 1];
    return !last.length || !last.text[last.length - 1] ||
           (last.length == 2 && memcmp(last.text, "0x", 2) == 0);
}

const lines *table_lines(const table *t)
{
    return &t->reader;
}
