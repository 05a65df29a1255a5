/* What the fuzz targets share. scripts/fuzz links them to libFuzzer. Otherwise they get a main
 * that runs their corpus, which holds every input that once failed. */
#ifndef TESTS_FUZZ_H
#define TESTS_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* Each target defines this. It aborts if something is wrong. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

/* The input with a NUL after it. The caller frees it. */
char *fuzz_text(const uint8_t *data, size_t size);

/* The path of a file that holds the input until the next call. */
const char *fuzz_file(const uint8_t *data, size_t size);

/* Requires a last error that says something, and that a terminal shows as text. */
void fuzz_check_error(void);

#endif
