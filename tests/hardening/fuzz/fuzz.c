#include "fuzz.h"

#include <devpool/status.h>
#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void fuzz_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: %s (last error: %s)\n", file, line, condition, devpool_last_error());
    abort();
}

char *fuzz_text(const uint8_t *data, size_t size)
{
    char *text = calloc(1, size + 1);
    REQUIRE(text);
    return memcpy(text, data, size);
}

const char *fuzz_file(const uint8_t *data, size_t size)
{
    static char path[32];
    static int fd = -1;
    if (fd < 0)
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd = memfd_create("input", MFD_CLOEXEC));
    REQUIRE(!ftruncate(fd, 0) && pwrite(fd, data, size, 0) == (ssize_t)size);
    return path;
}

void fuzz_check_error(void)
{
    const unsigned char *c = (const unsigned char *)devpool_last_error();
    REQUIRE(*c);
    for (; *c; c++)
        REQUIRE(*c >= ' ' && *c != 0x7f);
}

static void run_file(const char *path)
{
    static uint8_t data[1 << 20];
    FILE *file = fopen(path, "rbe");
    REQUIRE(file);
    size_t size = fread(data, 1, sizeof data, file);
    REQUIRE(feof(file) && !fclose(file));
    fprintf(stderr, "%s\n", path);
    LLVMFuzzerTestOneInput(data, size);
}

/* Runs the named files, or else the folder in $FUZZ_CORPUS that has the program's name. */
__attribute__((weak)) int main(int argc, char **argv)
{
    char pattern[PATH_MAX];
    glob_t corpus;
    for (int i = 1; i < argc; i++)
        run_file(argv[i]);
    if (argc > 1)
        return 0;
    const char *folder = getenv("FUZZ_CORPUS");
    REQUIRE(folder);
    snprintf(pattern, sizeof pattern, "%s/%s/*", folder, program_invocation_short_name);
    REQUIRE(glob(pattern, 0, NULL, &corpus) == 0);
    for (size_t i = 0; i < corpus.gl_pathc; i++)
        run_file(corpus.gl_pathv[i]);
    globfree(&corpus);
    return 0;
}
