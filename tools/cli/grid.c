#include "cli/grid.h"
#include "cli/message.h"
#include "core/size.h"
#include "core/text.h"
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

#define MAX_COLUMNS 24
/* Other columns are cut down to the first, to give the last column its room. They are left out only
 * to give it its least room. */
#define LEAST_WIDTH 8
#define LAST_ROOM 28
#define LEAST_LAST_ROOM 16

typedef struct grid_cell {
    char text[200];
    tint colour;
} grid_cell;

typedef struct column {
    const char *title;
    size_t width; /* 0 if it is left out */
    bool right, may_be_cut, may_go;
} column;

typedef struct layout {
    column columns[MAX_COLUMNS];
    size_t count, gap;
} layout;

bool wants_colour(void)
{
    const char *refusal = getenv("NO_COLOR"), *terminal = getenv("TERM");
    return isatty(STDOUT_FILENO) && !(refusal && *refusal) &&
           !(terminal && strcmp(terminal, "dumb") == 0);
}

void grid_add(grid *g, const char *format, ...)
{
    if (g->count == g->capacity) {
        g->capacity = 2 * g->capacity + 64;
        g->cells = resize_or_exit(g->cells, g->capacity, sizeof *g->cells);
    }
    grid_cell *cell = &g->cells[g->count++];
    va_list values;
    va_start(values, format);
    if (vsnprintf(cell->text, sizeof cell->text, format, values) >= (int)sizeof cell->text) {
        size_t end = sizeof cell->text - sizeof "+";
        while (end && (cell->text[end] & 0xc0) == 0x80)
            end--;
        memcpy(cell->text + end, "+", sizeof "+");
    }
    va_end(values);
    mend_utf8(cell->text);
    dp_make_printable(cell->text);
    cell->colour = PLAIN;
}

void grid_size(grid *g, uint64_t bytes)
{
    double amount = (double)bytes;
    const char *unit = "BKMGTPE";
    for (; amount >= 999.5; unit++)
        amount /= 1024;
    if (g->width)
        grid_add(g, "%.*f%c", amount < 99.95 && *unit != 'B', amount, *unit);
    else
        grid_add(g, "%s", dp_size_format(bytes).text);
}

void grid_limit(grid *g, uint64_t bytes)
{
    if (bytes)
        grid_size(g, bytes);
    else
        grid_add(g, "none");
}

void grid_share(grid *g, double share)
{
    grid_add(g, "%.1f%%", 100 * share);
}

void grid_tint(grid *g, tint colour)
{
    g->cells[g->count - 1].colour = colour;
}

/* How many bytes of the text fit in `most` cells of a terminal, and how many cells they take. */
static int measure(const char *text, size_t most, size_t *width)
{
    static locale_t utf8;
    utf8 = utf8 ? utf8 : newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
    locale_t earlier = uselocale(utf8);
    const char *c = text;
    for (*width = 0; *c; c += dp_max(dp_utf8_length(c), 1)) {
        wchar_t wide;
        int cells = mbtowc(&wide, c, dp_utf8_length(c)) > 0 ? abs(wcwidth(wide)) : 1;
        if (*width + (size_t)cells > most)
            break;
        *width += (size_t)cells;
    }
    uselocale(earlier);
    return (int)(c - text);
}

void print_line(const char *text, size_t width, FILE *to)
{
    fprintf(to, "%.*s\n", measure(text, width ? width : SIZE_MAX, &width), text);
}

static column column_at(const grid *g, size_t index, size_t count)
{
    const char *heading = g->headings[index];
    size_t marks = strspn(heading, ">?~*"), width;
    column c = {heading + marks, strlen(heading + marks), memchr(heading, '>', marks),
                memchr(heading, '~', marks), memchr(heading, '*', marks)};
    bool is_shown = !memchr(heading, '?', marks);
    for (size_t i = index; i < g->count; i += count) {
        measure(g->cells[i].text, SIZE_MAX, &width);
        c.width = dp_max(c.width, width);
        is_shown |= strcmp(g->cells[i].text, "-") != 0;
    }
    c.width = is_shown ? c.width : 0;
    return c;
}

static size_t needed_by(const layout *l, size_t last_room)
{
    const column *last = &l->columns[l->count - 1];
    size_t sum = last->may_be_cut ? dp_min(last->width, last_room) : last->width;
    for (const column *c = l->columns; c < last; c++)
        sum += c->width ? c->width + l->gap : 0;
    return sum;
}

static void fit(layout *l, size_t width)
{
    const column *last = &l->columns[l->count - 1];
    if (needed_by(l, LAST_ROOM) > width)
        l->gap = 1;
    for (column *c = l->columns; c < last; c++) {
        size_t over = dp_excess(needed_by(l, LAST_ROOM), width);
        if (c->may_be_cut && c->width > LEAST_WIDTH)
            c->width = dp_max(dp_excess(c->width, over), LEAST_WIDTH);
    }
    for (column *c = l->columns; c < last; c++)
        if (c->may_go && needed_by(l, LEAST_LAST_ROOM) > width)
            c->width = 0;
}

/* As in top(1), a '+' ends what was cut. `cells` is NULL for the headings. */
static void print_row(const layout *l, const grid_cell *cells, size_t room, FILE *to)
{
    static const char *const codes[] = {"", "\33[1m", "\33[33m", "\33[31m"};
    bool coloured = wants_colour();
    size_t blanks = 0, used;
    for (size_t i = 0; i < l->count && blanks < room; i++) {
        const column *c = &l->columns[i];
        const char *text = cells ? cells[i].text : c->title;
        tint colour = !coloured ? PLAIN : cells ? cells[i].colour : BOLD;
        size_t width = dp_min(c->width, room - blanks);
        if (!width)
            continue;
        bool is_cut = text[measure(text, width, &used)];
        int length = measure(text, width - is_cut, &used);
        size_t padding = width - used - is_cut;
        blanks += c->right ? padding : 0;
        fprintf(to, "%*s%s%.*s%s%s", (int)blanks, "", codes[colour], length, text,
                is_cut ? "+" : "", colour ? "\33[0m" : "");
        room -= blanks + used + is_cut;
        blanks = l->gap + (c->right ? 0 : padding);
    }
    fputc('\n', to);
}

size_t grid_print(grid *g, FILE *to, bool spaced)
{
    layout l = {.gap = 2};
    size_t width = g->width ? g->width : SIZE_MAX;
    while (g->headings[l.count])
        l.count++;
    if (!g->count || !l.count)
        return 0;
    for (size_t i = 0; i < l.count; i++)
        l.columns[i] = column_at(g, i, l.count);
    fit(&l, width);
    fputs(spaced ? "\n" : "", to);
    print_row(&l, NULL, width, to);
    for (size_t i = 0; i + l.count <= g->count; i += l.count)
        print_row(&l, &g->cells[i], width, to);
    size_t lines = spaced + 1 + g->count / l.count;
    free(g->cells);
    *g = (grid){.headings = g->headings, .width = g->width};
    return lines;
}
