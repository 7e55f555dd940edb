/* faultbox-shim: a service's parent, and the only holder of its seccomp listener. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

#define REPORT_INTERVAL_MS 5

static char **command;
static bool isolate;
static pid_t child;

static _Noreturn void finish(void)
{
    kill_tree();
    flush_reports();
    _exit(0);
}

/* A child that exits 0 and leaves descendants has daemonised: the service ends with the last. */
static void reap(void)
{
    static bool reported;
    static int last_status;
    bool failed = false;
    pid_t pid;
    for (int status; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
        if (WIFSTOPPED(status)) {
            finish_following(pid, status);
            continue;
        }
        /* On a terminal, the status is the command's own, as a shell would have it. */
        if (pid == child || (isolate && !failed))
            last_status = status;
        failed |= pid == child && status;
    }
    if (child && !reported && (failed || pid < 0)) {
        reported = true;
        flush_reports();
        report_spawn_failure();
        send_message(&(struct number){EXITED, last_status}, sizeof(struct number), -1);
    }
}

/* Returns false when the message makes no sense. */
static bool obey(const void *message, size_t length)
{
    switch (length < sizeof(uint32_t) ? 0 : *(const uint32_t *)message) {
    case ANSWER:
        if (length != sizeof(struct answer))
            return false;
        answer(message);
        return true;
    case TABLE:
        if (!set_table(message, length))
            return false;
        /* fall through */
    case SYNC:
        send_synced();
        return true;
    case SIGNAL:
        if (length != sizeof(struct number))
            return false;
        signal_tree(((const struct number *)message)->value);
        return true;
    case LAUNCH:
        if (child)
            return false;
        child = spawn(message, length, command, isolate);
        return true;
    }
    return false;
}

static _Noreturn void serve(int signals)
{
    static _Alignas(8) char message[MESSAGE_LIMIT];
    for (bool armed = false;;) {
        struct pollfd sources[] = {{channel, POLLIN, 0}, {signals, POLLIN, 0}};
        int ready = poll(sources, 2, armed ? REPORT_INTERVAL_MS : -1);
        if (!ready)
            armed = flush_reports();
        if (sources[1].revents) {
            struct signalfd_siginfo info;
            if (read(signals, &info, sizeof info) > 0 && info.ssi_signo == GUARD_DIED)
                finish();
            reap();
        }
        if (sources[0].revents) {
            ssize_t length = recv(channel, message, sizeof message, MSG_TRUNC);
            if (length <= 0)
                finish();
            if ((size_t)length > sizeof message || !obey(message, length)) {
                send_failure("understand a message", EPROTO);
                finish();
            }
            armed = true;
        }
    }
}

/* A terminal's signals are for the service and for Faultbox, which tells us when to stop. */
static sigset_t block_signals(void)
{
    sigset_t blocked;
    sigemptyset(&blocked);
    int signals[] = {SIGCHLD, GUARD_DIED, SIGINT, SIGQUIT, SIGHUP, SIGTERM};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaddset(&blocked, signals[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    return blocked;
}

int main(int count, char **arguments)
{
    int next = 1;
    for (; next < count && strcmp(arguments[next], "--"); next++) {
        if (!strcmp(arguments[next], "--isolate"))
            isolate = true;
        else if (!strcmp(arguments[next], "--channel") && next + 1 < count)
            channel = atoi(arguments[++next]);
        else
            next = count;
    }
    if (next + 1 >= count || fcntl(channel, F_SETFD, FD_CLOEXEC)) {
        fputs("usage: faultbox-shim --channel FD [--isolate] -- COMMAND...\n", stderr);
        return SHIM_FAILED;
    }
    command = arguments + next + 1;

    sigset_t blocked = block_signals();
    fork_guarded(isolate);
    open_proc();
    send_message(&(struct hello){HELLO, WIRE_VERSION, getpid()}, sizeof(struct hello), proc);
    int signals = signalfd(-1, &blocked, SFD_CLOEXEC);
    if (signals < 0)
        die("watch for signals");
    serve(signals);
}
