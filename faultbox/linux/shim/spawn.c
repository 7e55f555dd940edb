/* Starts the command under the filter. */
#include <errno.h>
#include <linux/filter.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "shim.h"

#define WAIT_KILLABLE_RECV (1UL << 5) /* Older headers lack it. */
#define NO_LISTENER (-1)

/* Once the filter is in, any syscall may wait for the listener, so the child speaks through
 * memory. It shares our descriptors until exec, which makes the listener ours without a send. */
static struct { atomic_bool filtered; int listener, error; const char *attempt; } *handover;

static _Noreturn void give_up(const char *attempt)
{
    handover->error = errno;
    handover->attempt = attempt;
    _exit(errno == ENOENT ? 127 : 126);
}

static int install(const struct sock_fprog *filter)
{
    /* Without the second flag, each signal makes a delayed call start over. */
    unsigned long flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | WAIT_KILLABLE_RECV;
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, filter);
    if (listener < 0 && errno == EINVAL)
        listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, filter);
    return listener;
}

static _Noreturn void become(const struct launch *launch, char **command)
{
    const gid_t *groups = (const void *)(launch + 1);
    struct sock_fprog filter = {launch->instructions, (void *)(groups + launch->groups)};
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (filter.len) {
        int listener = install(&filter);
        /* no_new_privs disables setuid programs, so it is set only when the kernel insists. */
        if (listener < 0 && errno == EACCES && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
            listener = install(&filter);
        if (listener < 0)
            give_up("install the seccomp filter");
        handover->listener = listener;
    }
    handover->filtered = true;
    if (launch->uid >= 0
        && (syscall(SYS_setgroups, launch->groups, groups) || syscall(SYS_setgid, launch->gid)
            || syscall(SYS_setuid, launch->uid)))
        give_up("change user");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execvp(command[0], command);
    give_up("execute the program");
}

static bool has_exited(pid_t child)
{
    siginfo_t info = {0};
    return waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT) || info.si_pid;
}

pid_t spawn(const struct launch *launch, size_t length, char **command, bool own_session)
{
    errno = EPROTO;
    if (length < sizeof *launch
        || length - sizeof *launch != launch->groups * sizeof(gid_t) + launch->instructions * sizeof(struct sock_filter))
        die("understand the launch message");
    handover = mmap(NULL, sizeof *handover, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (handover == MAP_FAILED)
        die("map memory");
    handover->listener = NO_LISTENER;

    pid_t child = syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
    if (child < 0)
        die("fork");
    if (!child) {
        if (own_session)
            setsid();
        become(launch, command);
    }
    while (!handover->filtered && !has_exited(child))
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);

    send_message(&(struct started){STARTED, WIRE_VERSION, getpid(), child}, sizeof(struct started), proc);
    if (handover->listener != NO_LISTENER)
        start_answering(handover->listener);
    return child;
}

/* For use once the child has exited. Returns whether it never became the command. */
bool report_spawn_failure(void)
{
    if (handover->attempt)
        send_failure(handover->attempt, handover->error);
    return handover->attempt;
}
