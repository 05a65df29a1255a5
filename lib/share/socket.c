#include "share/share.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

typedef union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} control;

socklen_t dp_share_address(uint64_t server, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "devpool-%016llx",
                          (unsigned long long)server);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

void dp_share_set_timeout(int socket, int option, int seconds)
{
    struct timeval span = {.tv_sec = seconds};
    setsockopt(socket, SOL_SOCKET, option, &span, sizeof span);
}

bool dp_share_send(int socket, const void *message, size_t size, int fd)
{
    struct iovec body = {(void *)message, size};
    struct msghdr header = {.msg_iov = &body, .msg_iovlen = 1};
    control extra = {.bytes = {0}};
    if (fd >= 0) {
        extra.header.cmsg_len = CMSG_LEN(sizeof fd);
        extra.header.cmsg_level = SOL_SOCKET;
        extra.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&extra.header), &fd, sizeof fd);
        header.msg_control = &extra;
        header.msg_controllen = sizeof extra;
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL)) == (ssize_t)size;
}

bool dp_share_receive(int socket, void *message, size_t least, size_t size, int *fd)
{
    struct iovec body = {message, size};
    control extra = {.bytes = {0}};
    struct msghdr header = {.msg_iov = &body,
                            .msg_iovlen = 1,
                            .msg_control = fd ? &extra : NULL,
                            .msg_controllen = fd ? CMSG_LEN(sizeof *fd) : 0};
    long received = TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_CMSG_CLOEXEC));
    if (fd) {
        *fd = -1;
        if (received >= 0 && extra.header.cmsg_type == SCM_RIGHTS)
            memcpy(fd, CMSG_DATA(&extra.header), sizeof *fd);
        if (received < (long)least && *fd >= 0)
            close(*fd);
    }
    return received >= (long)least;
}
