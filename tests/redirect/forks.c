/* Pinned memory across a fork. */
#include "support.h"
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE (8 * MIB)

/* Exits with what it reads once the parent has written again. */
static _Noreturn void be_the_child(char *host, int channel)
{
    unsigned char resident[1] = {0};
    char byte;
    if (read(channel, &byte, 1) != 1 || mincore(host, 1, resident) || !(*resident & 1))
        _exit(99);
    byte = host[0];
    host[1] = 9;
    _exit(byte);
}

START_TEST(a_child_gets_no_copy_and_the_parents_copies_stay_right)
{
    char *host = NULL, *back = NULL;
    void *device = NULL;
    int channel[2], status = 0;
    OK(work->select(0));
    OK(devpool_malloc_host((void **)&host, SIZE));
    OK(devpool_malloc_host((void **)&back, SIZE));
    OK(devpool_malloc(&device, SIZE));
    memset(host, 1, SIZE);
    EXPECT(!pipe(channel));
    pid_t child = fork();
    if (child == 0)
        be_the_child(host, channel[0]);

    memset(host, 2, SIZE);
    OK(runtime->copy(device, host, SIZE, NULL));
    OK(runtime->copy(back, device, SIZE, NULL));
    expect_no_faults();
    EXPECT(!memcmp(back, host, SIZE));
    EXPECT(write(channel[1], "", 1) == 1 && waitpid(child, &status, 0) == child);
    EXPECT(WIFEXITED(status) && WEXITSTATUS(status) == 2 && host[1] == 9);
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {a_child_gets_no_copy_and_the_parents_copies_stay_right, ANYWHERE, 0}};
    return run_tests("forks", cases, COUNT(cases));
}
