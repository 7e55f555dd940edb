/* The sending side of the socket to Faultbox. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shim.h"

int channel = -1;

/* Attaches `fd` unless it is negative. */
void send_message(const void *message, size_t length, int fd)
{
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof fd)]; } control = {0};
    struct iovec body = {(void *)message, length};
    struct msghdr packet = {.msg_iov = &body, .msg_iovlen = 1};
    if (fd >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        packet.msg_control = &control;
        packet.msg_controllen = sizeof control;
    }
    if (channel < 0)
        return;
    ssize_t sent;
    do
        sent = sendmsg(channel, &packet, MSG_NOSIGNAL);
    while (sent < 0 && errno == EINTR);
    /* A lost message must not go unnoticed: both ends now see the channel close. */
    if (sent < 0)
        shutdown(channel, SHUT_RDWR);
}

void send_failure(const char *attempt, int error)
{
    if (channel < 0)
        fprintf(stderr, "faultbox-shim: cannot %s: %s\n", attempt, strerror(error));
    struct { struct number head; char attempt[64]; } message = {{FAILED, error}, ""};
    snprintf(message.attempt, sizeof message.attempt, "%s", attempt);
    send_message(&message, sizeof message.head + strlen(message.attempt), -1);
}

/* Ends the conversation, which the main loop takes for Faultbox hanging up. */
void break_off(const char *attempt, int error)
{
    send_failure(attempt, error);
    shutdown(channel, SHUT_RDWR);
}

_Noreturn void die(const char *attempt)
{
    send_failure(attempt, errno);
    _exit(SHIM_FAILED);
}
