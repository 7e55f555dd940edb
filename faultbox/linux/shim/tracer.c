/* The role for a process that was started without us. A seccomp filter could never be taken back,
 * so calls are brought by ptrace, which ends with this process however that ends. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

/* Without TRACESYSGOOD, our death could deliver a SIGTRAP. */
#define OPTIONS (PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC)
#define GET_SYSCALL_INFO 0x420e
#define AT_ENTRY 1
#define MOST_DENIED 4096

struct syscall_info { uint8_t stop, pad[3]; uint32_t arch; uint64_t ip, sp, nr, args[6]; };

static pid_t root;
static bool spare_root, leaving;

/* Threads between the skipping of a call and its return. A container's own filter overwrites
 * the result of a skipped call, so it is set again on the way out. */
static struct { pid_t tid; int64_t result; } denied[MOST_DENIED];
static size_t denied_count;

/* An id is a serial number above the thread's id, which an exec can pass to another thread. */
static bool respond_to_tracee(uint64_t id, bool proceed, int error, int64_t value)
{
    pid_t tid = (uint32_t)id;
    int64_t result = error ? -error : value;
    if (!proceed && set_result(tid, result, true) && denied_count < MOST_DENIED) {
        denied[denied_count].tid = tid;
        denied[denied_count++].result = result;
    }
    return !ptrace(PTRACE_SYSCALL, tid, 0, 0);
}

static void finish_denial(pid_t tid)
{
    for (size_t i = 0; i < denied_count; i++) {
        if (denied[i].tid == tid) {
            set_result(tid, denied[i].result, false);
            denied[i] = denied[--denied_count];
            return;
        }
    }
}

static void on_syscall(pid_t tid)
{
    static uint64_t serial;
    struct syscall_info info = {0};
    ptrace(GET_SYSCALL_INFO, tid, sizeof info, &info);
    if (info.stop != AT_ENTRY || leaving) {
        finish_denial(tid);
        ptrace(PTRACE_SYSCALL, tid, 0, 0);
        return;
    }
    struct seccomp_notif call = {.id = ++serial << 32 | tid, .pid = tid, .data = {info.nr, info.arch, info.ip, {0}}};
    memcpy(call.data.args, info.args, sizeof info.args);
    decide(&call);
}

static void on_child(pid_t tid, int status)
{
    int signal = WSTOPSIG(status), event = status >> 16;
    bool gone = tid < 0 || !WIFSTOPPED(status);
    /* When another thread execs, it takes the first one's id, whose death is never reported. */
    if (gone || event == PTRACE_EVENT_EXEC) {
        finish_denial(tid);
        forget_questions(tid);
    }
    if (gone)
        return;
    if (signal == (SIGTRAP | 0x80)) {
        on_syscall(tid);
    } else if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) {
        ptrace(PTRACE_LISTEN, tid, 0, 0); /* Someone else stopped it, so it stays stopped. */
    } else {
        /* A traced thread is also woken by the signals that it ignores. */
        if (event == PTRACE_EVENT_STOP || !event)
            undo_interruption(tid);
        ptrace(PTRACE_SYSCALL, tid, 0, event ? 0 : signal);
    }
}

/* Exiting detaches from every thread, and wakes none that is asleep. */
static _Noreturn void leave(void)
{
    leaving = true;
    for (int patience = 1000, status; denied_count && patience; patience--) {
        pid_t tid = waitpid(-1, &status, WNOHANG | __WALL);
        tid ? on_child(tid, status) : (void)usleep(100);
    }
    _exit(0);
}

static void on_signal(int signal)
{
    if (signal == GUARD_DIED || signal == SIGTERM)
        leave();
}

static bool is_alive(pid_t tid)
{
    char link[32], target[1];
    snprintf(link, sizeof link, "%d/cwd", tid);
    return readlinkat(proc, link, target, sizeof target) >= 0 || errno != ENOENT;
}

static int seize_thread(pid_t tid, long unused)
{
    (void)unused;
    if (!ptrace(PTRACE_SEIZE, tid, 0, OPTIONS))
        return !ptrace(PTRACE_INTERRUPT, tid, 0, 0);
    int error = errno;
    long tracer = status_field(tid, "\nTracerPid:");
    if (tracer == getpid() || !is_alive(tid))
        return 0;
    errno = tracer > 0 ? EBUSY : error;
    die("trace the process");
}

static int seize_process(pid_t pid, long unused)
{
    char threads[32];
    snprintf(threads, sizeof threads, "/proc/%d/task", pid);
    /* Faultbox may itself be a descendant, when it was started from the target's shell. */
    bool ours = pid == getsid(0) || descends_from(pid, getsid(0)) || descends_from(getpid(), pid);
    bool wanted = pid == root ? !spare_root : descends_from(pid, root) && !ours;
    return wanted ? each_number(threads, seize_thread, unused) : 0;
}

_Noreturn void run_tracer(pid_t pid, bool spare)
{
    static const struct role role = {on_child, on_signal, leave, NULL, NULL, true};
    root = pid;
    spare_root = spare;
    respond = respond_to_tracee;
    block_signals(false);
    fork_guarded(false, true);
    open_proc();
    /* What a seized thread starts is traced from birth. Another pass finds what the others started. */
    while (each_number("/proc", seize_process, 0)) {}
    greet(&role, NULL);
    serve(&role);
}
