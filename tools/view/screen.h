/* A terminal's second screen, which shows tables that scroll. */
#ifndef TOOLS_VIEW_SCREEN_H
#define TOOLS_VIEW_SCREEN_H

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <termios.h>

typedef struct screen {
    bool is_taken; /* otherwise the views follow each other as plain lines */
    bool has_keys;
    struct termios earlier;
    sigset_t waiting;   /* signals arrive only while it waits */
    size_t first, page; /* of the lines that scroll: the first shown, and how many fit */
} screen;

/* Other keys are their characters. */
enum {
    KEY_NONE = 256,
    KEY_END_VIEW, /* a signal, or the end of the input */
    KEY_UP,
    KEY_DOWN,
    KEY_LEFT,
    KEY_RIGHT,
    KEY_PAGE_UP,
    KEY_PAGE_DOWN,
    KEY_HOME,
    KEY_END
};

/* Catches the signals that end a view, and takes the terminal if that is wanted and possible. */
void screen_open(screen *s, bool wants_terminal);
void screen_close(const screen *s);

/* 0 if standard output is no terminal. */
size_t screen_columns(void);

/* `text` is tables, with a blank line before each but the first. Its first `pinned` lines stay in
 * place if there is room, and the heading of a table stays above its rows. No line may be wider
 * than the screen. */
void screen_draw(screen *s, char *text, size_t pinned, const char *hint);

/* Waits for a key. Those that scroll up and down have taken effect by the next drawing. */
int screen_wait(screen *s, uint64_t microseconds);

#endif
