#include "view/screen.h"
#include "cli/message.h"
#include "core/size.h"
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* How long the rest of an escape sequence may take. */
#define SEQUENCE_MS 50

static volatile sig_atomic_t caught;

static void note_signal(int number)
{
    caught = number;
}

/* No cursor and no wrapping, and keys as they are typed. */
static void enter(screen *s)
{
    if (!s->is_taken)
        return;
    if ((s->has_keys = tcgetattr(STDIN_FILENO, &s->earlier) == 0)) {
        struct termios raw = s->earlier;
        raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    }
    fputs("\33[?1049h\33[?25l\33[?7l", stdout);
}

void screen_open(screen *s, bool wants_terminal)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    const char *terminal = getenv("TERM");
    *s = (screen){.is_taken = wants_terminal && isatty(STDOUT_FILENO) &&
                              !(terminal && strcmp(terminal, "dumb") == 0)};
    sigset_t held;
    sigemptyset(&held);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        sigaction(numbers[i], &(struct sigaction){.sa_handler = note_signal}, NULL);
        sigaddset(&held, numbers[i]);
    }
    sigprocmask(SIG_BLOCK, &held, &s->waiting);
    enter(s);
}

void screen_close(const screen *s)
{
    if (s->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &s->earlier);
    fputs(s->is_taken ? "\33[?7h\33[?25h\33[?1049l" : "", stdout);
    fflush(stdout);
}

static struct winsize measure(void)
{
    struct winsize size;
    bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row && size.ws_col;
    return known ? size : (struct winsize){.ws_row = 24, .ws_col = 80};
}

size_t screen_columns(void)
{
    return isatty(STDOUT_FILENO) ? measure().ws_col : 0;
}

static char **split_lines(char *text, size_t *count)
{
    char **lines = NULL;
    for (*count = 0; text && *text; ++*count) {
        if (*count % 256 == 0)
            lines = resize_or_exit(lines, *count + 256, sizeof *lines);
        lines[*count] = strsep(&text, "\n");
    }
    return lines;
}

static const char *heading_over(char *const *lines, size_t at)
{
    while (at && *lines[at] && *lines[at - 1])
        at--;
    return lines[at];
}

void screen_draw(screen *s, char *text, size_t pinned, const char *hint)
{
    struct winsize size = measure();
    size_t count, rows = dp_max(size.ws_row, 2) - 1;
    char **lines = split_lines(text, &count), footer[256] = "";
    pinned = pinned <= dp_min(rows / 2, count) ? pinned : 0;
    s->page = rows - pinned;
    s->first = dp_min(s->first, dp_excess(count, rows));
    fputs("\33[H", stdout);
    for (size_t row = 0; row < rows; row++) {
        size_t at = row < pinned ? row : row + s->first;
        printf("\33[K%s\n", at >= count ? "" : row == pinned ? heading_over(lines, at) : lines[at]);
    }
    if (count > rows)
        snprintf(footer, sizeof footer, "%zu below  ", count - rows - s->first);
    snprintf(footer + strlen(footer), sizeof footer - strlen(footer), "%s",
             s->has_keys ? hint : "");
    printf("\33[K%.*s", size.ws_col, footer);
    fflush(stdout);
    free(lines);
}

static int next_byte(void)
{
    unsigned char byte;
    struct pollfd keys = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&keys, 1, SEQUENCE_MS) > 0 && read(STDIN_FILENO, &byte, 1) == 1 ? byte : -1;
}

/* What follows ESC [ or ESC O. Terminals differ on Home and End. */
static int read_sequence(void)
{
    static const struct {
        const char *text;
        int key;
    } known[] = {{"A", KEY_UP},   {"B", KEY_DOWN},  {"C", KEY_RIGHT},    {"D", KEY_LEFT},
                 {"H", KEY_HOME}, {"1~", KEY_HOME}, {"7~", KEY_HOME},    {"F", KEY_END},
                 {"4~", KEY_END}, {"8~", KEY_END},  {"5~", KEY_PAGE_UP}, {"6~", KEY_PAGE_DOWN}};
    char text[16] = "";
    int byte = next_byte();
    if (byte != '[' && byte != 'O')
        return KEY_NONE;
    for (size_t n = 0; n < sizeof text - 1 && (byte = next_byte()) > 0; n++) {
        text[n] = (char)byte;
        if (byte >= '@')
            break;
    }
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (strcmp(text, known[i].text) == 0)
            return known[i].key;
    return KEY_NONE;
}

/* A page leaves one line to the heading. screen_draw stops at the end. */
static void scroll(screen *s, int key)
{
    size_t page = dp_max(s->page, 2) - 1;
    if (key == KEY_UP || key == 'k' || key == KEY_PAGE_UP)
        s->first = dp_excess(s->first, key == KEY_PAGE_UP ? page : 1);
    else if (key == KEY_DOWN || key == 'j' || key == KEY_PAGE_DOWN || key == ' ')
        s->first += key == KEY_DOWN || key == 'j' ? 1 : page;
    else if (key == KEY_HOME || key == KEY_END)
        s->first = key == KEY_HOME ? 0 : SIZE_MAX;
}

int screen_wait(screen *s, uint64_t microseconds)
{
    struct pollfd keys = {.fd = s->has_keys ? STDIN_FILENO : -1, .events = POLLIN};
    struct timespec span = {(time_t)(microseconds / 1000000),
                            (long)(microseconds % 1000000) * 1000};
    caught = 0;
    int key = ppoll(&keys, 1, &span, &s->waiting) > 0 ? next_byte() : KEY_NONE;
    if (caught == SIGTSTP) {
        screen_close(s);
        raise(SIGSTOP);
        enter(s);
    }
    if (key < 0 || (caught && caught != SIGWINCH && caught != SIGTSTP))
        return KEY_END_VIEW;
    key = key == '\33' ? read_sequence() : key;
    scroll(s, key);
    return key;
}
