#include "limit/holders.h"

#include "limit/context_charge.h"
#include "limit/member.h"
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

dp_holders dp_holders_beside(const dp_counter *counter, const dp_counter *refuser)
{
    dp_holders others = {0};
    if (!refuser && dp_counter_is_gpu(counter) && dp_gpu_holders(counter->device, &others))
        return others;
    const dp_counter *shared = refuser ? refuser : dp_counter_of_group(counter);
    return shared && shared->member ? dp_member_holders(shared->member) : others;
}

dp_size_text dp_process_name(pid_t pid)
{
    char path[32];
    dp_size_text name = {""};
    snprintf(path, sizeof path, "/proc/%d/comm", (int)pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return name;
    ssize_t length = read(fd, name.text, sizeof name.text);
    name.text[length > 0 ? length - 1 : 0] = '\0';
    close(fd);
    return name;
}
