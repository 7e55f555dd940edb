/* Makes sure that no descendant outlives the shim, however the shim ends. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

#define NO_FRESH_PROC 124

static pid_t parent_of(pid_t pid)
{
    char name[32], stat[256] = "";
    snprintf(name, sizeof name, "/proc/%d/stat", pid);
    int file = open(name, O_RDONLY | O_CLOEXEC);
    char *after_name = read(file, stat, sizeof stat - 1) > 0 ? strrchr(stat, ')') : NULL;
    close(file);
    return after_name ? atoi(after_name + 3) : 0;
}

void signal_tree(int signal)
{
    pid_t self = getpid();
    if (self == 1) {
        kill(-1, signal);
        return;
    }
    DIR *processes = opendir("/proc");
    if (!processes)
        return;
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name), ancestor = pid;
        while (ancestor > 1 && ancestor != self)
            ancestor = parent_of(ancestor);
        if (ancestor == self && pid != self)
            kill(pid, signal);
    }
    closedir(processes);
}

void kill_tree(void)
{
    /* As the subreaper we inherit whatever escapes a round, until no child is left. */
    for (pid_t reaped; (reaped = waitpid(-1, NULL, WNOHANG | __WALL)) >= 0;) {
        if (!reaped) {
            signal_tree(SIGKILL);
            usleep(200);
        }
    }
}

static bool mount_fresh_proc(void)
{
    /* First cut propagation, so that the mount stays in our own namespace. */
    return !mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL)
        && !mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
}

/* Returns in a child. The parent stays as a guard, and each kills the tree if the other dies.
 * Where we may, the child is also the init of a PID namespace, and the kernel does the killing. */
void fork_guarded(bool isolate)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t child = isolate ? syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWNS | SIGCHLD, 0, 0, 0, 0) : fork();
    if (!child) {
        if (isolate && !mount_fresh_proc())
            _exit(NO_FRESH_PROC);
        prctl(PR_SET_CHILD_SUBREAPER, 1);
        prctl(PR_SET_PDEATHSIG, GUARD_DIED);
        return;
    }
    if (child < 0 && !isolate)
        die("fork");
    int status = 0;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    if (isolate && (child < 0 || status == W_EXITCODE(NO_FRESH_PROC, 0))) {
        fork_guarded(false);
        return;
    }
    /* The channel closes with us, so its end tells Faultbox that the tree is gone. */
    kill_tree();
    _exit(status ? SHIM_FAILED : 0);
}
