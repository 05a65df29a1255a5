#include "cli/message.h"
#include "cli/command.h"
#include "core/lock.h"
#include "core/text.h"
#include <stdlib.h>
#include <unistd.h>

#define QUIET_NS 1000000000u
#define TERMINAL_PERIOD_NS 200000000u
#define LOG_PERIOD_NS 5000000000u

static uint64_t progress_due;
static int progress_width; /* of the line now on the terminal */

void mend_utf8(char *text)
{
    for (; *text; text += dp_utf8_length(text))
        if (!dp_utf8_length(text))
            *text = '?';
}

printable_text printable(const char *text)
{
    printable_text copy;
    snprintf(copy.text, sizeof copy.text, "%s", text);
    dp_make_printable(copy.text);
    return copy;
}

void vmessage(const char *format, va_list values)
{
    char text[2 * DP_MESSAGE_MAX];
    vsnprintf(text, sizeof text, format, values);
    dp_make_printable(text);
    progress_clear();
    fprintf(stderr, "devpool: %s\n", text);
}

void message(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vmessage(format, values);
    va_end(values);
}

void *resize_or_exit(void *items, size_t count, size_t size)
{
    void *memory = reallocarray(items, count ? count : 1, size);
    if (!memory) {
        message("the host refused this command more memory: is it full, or is `ulimit -v` set?");
        exit(EXIT_NO_MEMORY);
    }
    return memory;
}

void progress(const char *format, ...)
{
    uint64_t now = dp_now_ns();
    if (!progress_due)
        progress_due = now + QUIET_NS;
    if (now < progress_due)
        return;

    char text[80]; /* a line that wrapped could not be rewritten */
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    dp_make_printable(text);

    bool terminal = isatty(STDERR_FILENO);
    progress_due = now + (terminal ? TERMINAL_PERIOD_NS : LOG_PERIOD_NS);
    if (terminal)
        progress_width = fprintf(stderr, "\r%-*s", progress_width, text) - 1;
    else
        message("%s", text);
}

void progress_clear(void)
{
    if (progress_width > 0)
        fprintf(stderr, "\r%*s\r", progress_width, "");
    progress_width = 0;
}

static void show_log(void *is_shown, devpool_log_level level, const char *text)
{
    if (*(const bool *)is_shown)
        message("%s%s", level == DEVPOOL_LOG_WARNING ? "warning: " : "", text);
}

void message_show_log(bool is_shown)
{
    static bool choices[] = {false, true};
    devpool_set_log_hook(show_log, &choices[is_shown]);
}
