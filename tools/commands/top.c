#include "cli/message.h"
#include "commands/commands.h"
#include "core/size.h"
#include "service/census.h"
#include "service/tables.h"
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

enum {
    INTERVAL,
    COUNT,
    FLAG_COUNT
};

static const flag flags[] = {
    [INTERVAL] = {"interval", "TIME", "the time between two views (default: 1s)", NULL},
    [COUNT] = {"count", "N", "stop after N views", NULL},
};

typedef struct screen {
    bool is_terminal, has_keys, buckets;
    struct termios earlier;
    sigset_t waiting; /* signals arrive only while it waits */
} screen;

static volatile sig_atomic_t caught;

static void note_signal(int number)
{
    caught = number;
}

/* The terminal's second screen, with no cursor and no wrapping, and keys as they are typed. */
static void enter(screen *s)
{
    if (!s->is_terminal)
        return;
    if ((s->has_keys = tcgetattr(STDIN_FILENO, &s->earlier) == 0)) {
        struct termios raw = s->earlier;
        raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    }
    fputs("\33[?1049h\33[?25l\33[?7l", stdout);
}

static void leave(const screen *s)
{
    if (s->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &s->earlier);
    fputs(s->is_terminal ? "\33[?7h\33[?25h\33[?1049l" : "", stdout);
    fflush(stdout);
}

static uint64_t reserved_by(const json_t *process)
{
    uint64_t sum = 0;
    EACH_AT (pool, process, "pools")
        sum += count_at(pool, "reserved_bytes");
    return sum;
}

static int largest_first(const void *a, const void *b)
{
    uint64_t x = reserved_by(*(json_t *const *)a), y = reserved_by(*(json_t *const *)b);
    return (x < y) - (x > y);
}

static void print_view(const screen *s, const json_t *report, FILE *to)
{
    char clock[16] = "";
    struct tm local;
    uint64_t reserved = 0;
    if (localtime_r(&(time_t){time(NULL)}, &local))
        strftime(clock, sizeof clock, "%T", &local);
    EACH_AT (process, report, "processes")
        reserved += reserved_by(process);
    fprintf(to, "devpool top  %s  processes: %zu  reserved: %s%s\n\n", clock,
            json_array_size(json_object_get(report, "processes")), dp_size_format(reserved).text,
            s->has_keys ? "  (b: buckets, q: quit)" : "");
    tables_print(report, s->buckets, to);
}

static void draw(const screen *s, const json_t *report)
{
    char *text;
    size_t length;
    struct winsize size = {0};
    FILE *page = s->is_terminal ? open_memstream(&text, &length) : NULL;
    print_view(s, report, page ? page : stdout);
    if (!page) {
        putchar('\n');
    } else if (fclose(page) == 0) {
        int rows = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row ? size.ws_row : 24;
        fputs("\33[H", stdout);
        for (char *rest = text, *line; rows-- && (line = strsep(&rest, "\n"));)
            printf("\33[K%s%s", line, rows ? "\n" : "");
        fputs("\33[J", stdout);
        free(text);
    }
    fflush(stdout);
}

/* False if the view is to end. */
static bool rest(screen *s, uint64_t milliseconds)
{
    struct pollfd keys = {.fd = s->has_keys ? STDIN_FILENO : -1, .events = POLLIN};
    struct timespec span = {(time_t)(milliseconds / 1000), (long)(milliseconds % 1000) * 1000000};
    char key = 0;
    caught = 0;
    if (ppoll(&keys, 1, &span, &s->waiting) > 0 && read(STDIN_FILENO, &key, 1) != 1)
        return false;
    s->buckets ^= key == 'b';
    if (caught == SIGTSTP) {
        leave(s);
        raise(SIGSTOP);
        enter(s);
    }
    return key != 'q' && (!caught || caught == SIGWINCH || caught == SIGTSTP);
}

static void catch_signals(screen *s)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    sigset_t held;
    sigemptyset(&held);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        sigaction(numbers[i], &(struct sigaction){.sa_handler = note_signal}, NULL);
        sigaddset(&held, numbers[i]);
    }
    sigprocmask(SIG_BLOCK, &held, &s->waiting);
}

static int run(const arguments *args)
{
    uint64_t interval_ms = 1000, count = UINT64_MAX;
    if (!flag_time(args, INTERVAL, 50, &interval_ms) ||
        !flag_number(args, COUNT, 1, INT64_MAX, &count))
        return EXIT_USAGE;
    const char *terminal = getenv("TERM");
    screen s = {.is_terminal = isatty(STDOUT_FILENO) && !args->flags[COUNT] &&
                               !(terminal && strcmp(terminal, "dumb") == 0)};
    devpool_status status;
    json_t *report;
    catch_signals(&s);
    enter(&s);
    while ((status = census_take(args->operand_count ? args->operands[0] : NULL, &report)) ==
           DEVPOOL_OK) {
        json_sort(json_object_get(report, "processes"), largest_first);
        draw(&s, report);
        json_decref(report);
        if (!--count || ferror(stdout) || !rest(&s, interval_ms))
            break;
    }
    leave(&s);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command top_command = {
    .name = "top",
    .summary = "Watch the statistics live, largest process first",
    .details = "The key b shows the buckets, and q quits. With --count, or not on a terminal,\n"
               "the views follow each other as plain lines.",
    .operands = "[PID]",
    .max_operands = 1,
    .takes_pid = true,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
