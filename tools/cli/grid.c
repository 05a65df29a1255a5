#include "cli/grid.h"
#include "cli/message.h"
#include "core/size.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_COLUMNS 24

typedef struct grid_cell {
    char text[136];
    tint colour;
} grid_cell;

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
    vsnprintf(cell->text, sizeof cell->text, format, values);
    va_end(values);
    dp_make_printable(cell->text);
    cell->colour = PLAIN;
}

void grid_size(grid *g, uint64_t bytes)
{
    grid_add(g, "%s", dp_size_format(bytes).text);
}

void grid_limit(grid *g, uint64_t bytes)
{
    grid_add(g, "%s", bytes ? dp_size_format(bytes).text : "none");
}

void grid_share(grid *g, double share)
{
    grid_add(g, "%.1f%%", 100 * share);
}

void grid_tint(grid *g, tint colour)
{
    g->cells[g->count - 1].colour = colour;
}

static size_t width_of(const char *text)
{
    size_t width = 0;
    for (; *text; text++)
        width += (*text & 0xc0) != 0x80;
    return width;
}

static void print_cell(FILE *to, const char *const *heading, size_t width, const char *text,
                       tint colour)
{
    static const char *const codes[] = {"", "\33[1m", "\33[33m", "\33[31m"};
    int padding = (int)(width - width_of(text));
    bool right = **heading == '>', last = !heading[1];
    fprintf(to, "%*s%s%s%s", right ? padding : 0, "", codes[colour], text, colour ? "\33[0m" : "");
    fprintf(to, "%*s%s", right || last ? 0 : padding, "", last ? "\n" : "  ");
}

void grid_print(grid *g, FILE *to, bool spaced)
{
    const char *titles[MAX_COLUMNS];
    size_t widths[MAX_COLUMNS], columns = 0;
    bool coloured = wants_colour();
    for (; g->headings[columns]; columns++) {
        titles[columns] = g->headings[columns] + (*g->headings[columns] == '>');
        widths[columns] = strlen(titles[columns]);
    }
    if (!g->count || !columns)
        return;
    for (size_t i = 0; i < g->count; i++)
        widths[i % columns] = dp_max(widths[i % columns], width_of(g->cells[i].text));
    fputs(spaced ? "\n" : "", to);
    for (size_t i = 0; i < columns; i++)
        print_cell(to, &g->headings[i], widths[i], titles[i], coloured ? BOLD : PLAIN);
    for (size_t i = 0; i < g->count; i++)
        print_cell(to, &g->headings[i % columns], widths[i % columns], g->cells[i].text,
                   coloured ? g->cells[i].colour : PLAIN);
    free(g->cells);
    *g = (grid){.headings = g->headings};
}
