#include "cli/grid.h"
#include "cli/message.h"
#include "commands/commands.h"
#include "core/lock.h"
#include "core/size.h"
#include "service/tables.h"
#include "view/screen.h"
#include "view/view.h"
#include <stdlib.h>
#include <time.h>

#define SHIFT_STEP 8

enum {
    INTERVAL = VIEW_FLAG_COUNT,
    COUNT,
    FLAG_COUNT
};

static const flag flags[] = {
    VIEW_FLAGS,
    [INTERVAL] = {"interval", "TIME", "the time between two views (default: 1s)", NULL},
    [COUNT] = {"count", "N", "stop after N views", NULL},
};

typedef struct top {
    screen screen;
    selection selection;
    table_style style;
} top;

static void print_title(const top *t, const json_t *shown, FILE *to)
{
    const selection *s = &t->selection;
    char clock[16] = "", title[1024];
    struct tm local;
    if (localtime_r(&(time_t){time(NULL)}, &local))
        strftime(clock, sizeof clock, "%T", &local);
    size_t count = json_array_size(json_object_get(shown, "processes")) +
                   json_array_size(json_object_get(shown, "other_processes"));
    int length =
        snprintf(title, sizeof title, "devpool top  %s  %zu process%s, by %s%s", clock, count,
                 count == 1 ? "" : "es", sort_key_names[s->sort], s->reversed ? " reversed" : "");
    for (int i = 0; i < FILTER_COUNT; i++)
        if (*s->only[i])
            length += snprintf(title + length, sizeof title - (size_t)length, ", %s %s",
                               flags[i].name, s->only[i]);
    print_line(printable(title).text, t->style.width, to);
}

static void draw(top *t, const json_t *report)
{
    char *text;
    size_t length;
    json_t *shown = selection_apply(&t->selection, report);
    FILE *page = t->screen.is_taken ? open_memstream(&text, &length) : NULL;
    t->style.width = screen_columns();
    t->style.shift = dp_min(t->style.shift, tables_most_shift(shown));
    print_title(t, shown, page ? page : stdout);
    size_t head = 1 + tables_print(shown, &t->style, page ? page : stdout);
    json_decref(shown);
    if (!page) {
        putchar('\n');
        fflush(stdout);
    } else if (fclose(page) == 0) {
        screen_draw(&t->screen, text, head,
                    "arrows  s,r: sort  u,g,d: user,group,device  b: buckets  q: quit");
        free(text);
    }
}

static void obey(top *t, int key, const json_t *report)
{
    if (key == 'b')
        t->style.buckets = !t->style.buckets;
    else if (key == 's')
        t->selection.sort = (t->selection.sort + 1) % SORT_KEY_COUNT;
    else if (key == 'r')
        t->selection.reversed = !t->selection.reversed;
    else if (key == KEY_LEFT || key == 'h')
        t->style.shift = dp_excess(t->style.shift, SHIFT_STEP);
    else if (key == KEY_RIGHT || key == 'l')
        t->style.shift += SHIFT_STEP;
    for (int i = 0; i < FILTER_COUNT; i++)
        if (key == *flags[i].name)
            selection_advance(&t->selection, i, report);
}

/* A key redraws the same report, since taking one may wait for a silent process. False if the view
 * is to end. */
static bool rest(top *t, const json_t *report, uint64_t milliseconds)
{
    uint64_t due = dp_now_us() + milliseconds * 1000;
    for (;;) {
        int key = screen_wait(&t->screen, dp_excess(due, dp_now_us()));
        if (key == 'q' || key == KEY_END_VIEW)
            return false;
        obey(t, key, report);
        if (t->screen.is_taken)
            draw(t, report);
        if (dp_now_us() >= due)
            return true;
    }
}

static int run(const arguments *args)
{
    uint64_t interval_ms = 1000, count = UINT64_MAX;
    top t = {.selection.sort = BY_MEMORY};
    if (!view_read_flags(args, &t.selection) || !flag_time(args, INTERVAL, 50, &interval_ms) ||
        !flag_number(args, COUNT, 1, INT64_MAX, &count))
        return EXIT_USAGE;
    const char *target = args->operand_count ? args->operands[0] : NULL;
    devpool_status status;
    json_t *report;
    screen_open(&t.screen, !args->flags[COUNT]);
    for (bool goes_on = true; goes_on && (status = view_take(target, &report)) == DEVPOOL_OK;) {
        draw(&t, report);
        goes_on = --count && !ferror(stdout) && rest(&t, report, interval_ms);
        json_decref(report);
    }
    screen_close(&t.screen);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command top_command = {
    .name = "top",
    .summary = "Watch the GPUs and their processes live, largest first",
    .details = "Up, Down, PgUp, PgDn, Home and End scroll. Left and Right move the command\n"
               "lines. s sorts by the next key, and r reverses. u, g and d show only the next\n"
               "user, group or device. b adds the buckets, and q quits. With --count, or not on\n"
               "a terminal, the views follow each other as plain lines.",
    .operands = "[PID]",
    .max_operands = 1,
    .takes_pid = true,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
