/* Ends Faultbox's TCP connections if it freezes. A service that is not ours may be talking
 * through its proxy, and would otherwise hang with it. */
#include <netinet/in.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shim.h"

static pid_t faultbox;

static int disconnect(pid_t fd, long unused)
{
    (void)unused;
    int copy = copy_descriptor(faultbox, fd), protocol = 0;
    if (copy < 0)
        return 0;
    getsockopt(copy, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
    /* Resets a connection, and stops a listener with all that waits to be accepted. */
    int ended = protocol == IPPROTO_TCP && !connect(copy, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    close(copy);
    return ended;
}

static _Noreturn void on_hang_up(void)
{
    char descriptors[32], byte;
    snprintf(descriptors, sizeof descriptors, "/proc/%d/fd", faultbox);
    if (recv(channel, &byte, 1, MSG_PEEK | MSG_DONTWAIT) < 0)
        each_number(descriptors, disconnect, 0);
    _exit(0);
}

static void on_child(pid_t pid, int status) { (void)pid, (void)status; }
static void on_signal(int signal) { (void)signal; }

_Noreturn void run_watchdog(void)
{
    static const struct role role = {on_child, on_signal, on_hang_up, NULL, NULL, true};
    faultbox = getppid();
    block_signals(false);
    open_proc();
    greet(&role, NULL);
    serve(&role);
}
