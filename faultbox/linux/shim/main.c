/* faultbox-shim: brings a service's syscalls to Faultbox, and answers most of them itself. */
#include <fcntl.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "shim.h"

static char default_syscalls[] = "write,fsync,open,connect,sendto";

static int usage(FILE *to, int status)
{
    fprintf(to,
            "usage: faultbox-shim [--syscalls NAME,...] -- COMMAND...\n\n"
            "Runs COMMAND so that Faultbox can attach to it and fault these syscalls and families\n"
            "at little cost. The default is %s.\n",
            default_syscalls);
    return status;
}

static void connect_channel(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int calling = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (connect(calling, (void *)&address, sizeof address))
        die("reach Faultbox");
    channel = calling;
}

int main(int count, char **arguments)
{
    /* All but the first two are for Faultbox's own use. */
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'},          {"syscalls", required_argument, NULL, 's'},
        {"channel", required_argument, NULL, 'c'}, {"connect", required_argument, NULL, 'C'},
        {"isolate", no_argument, NULL, 'i'},       {"poke", required_argument, NULL, 'p'},
        {"trace", required_argument, NULL, 't'},   {"trace-below", required_argument, NULL, 'T'},
        {"watchdog", no_argument, NULL, 'w'},      {0},
    };
    char *syscalls = default_syscalls;
    bool isolate = false, in_container = false;
    int job = 0, pid = 0;
    for (int option; (option = getopt_long(count, arguments, "+h", options, NULL)) != -1;) {
        switch (option) {
        case 'h': return usage(stdout, 0);
        case 's': syscalls = optarg; break;
        case 'c': channel = atoi(optarg); break;
        case 'C': connect_channel(optarg), in_container = true; break;
        case 'i': isolate = true; break;
        case 'p': case 't': case 'T': job = option, pid = atoi(optarg); break;
        case 'w': job = option; break;
        default: return usage(stderr, SHIM_FAILED);
        }
    }
    char **command = arguments + optind;
    fcntl(channel, F_SETFD, FD_CLOEXEC);
    if (job == 'p')
        run_poke(pid, command);
    if (job == 'w' && channel >= 0)
        run_watchdog();
    if (job && channel >= 0)
        run_tracer(pid, job == 'T');
    if (job || !*command)
        return usage(stderr, SHIM_FAILED);
    if (channel >= 0)
        run_launched(command, isolate, in_container);
    run_wrapped(command, syscalls);
}
