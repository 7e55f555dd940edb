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
#define POLL_MICROSECONDS 100
#define MOST_POLLS 1000
#define MOST_DRAINED 64

struct syscall_info { uint8_t stop, pad[3]; uint32_t arch; uint64_t ip, sp, nr, args[6]; };

static pid_t root;
static bool spare_root, leaving;
/* How many more times we wait for a thread to stop before we leave. */
static int patience = MOST_POLLS;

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

static bool is_alive(pid_t tid)
{
    char link[32], target[1];
    snprintf(link, sizeof link, "%d/cwd", tid);
    return readlinkat(proc, link, target, sizeof target) >= 0 || errno != ENOENT;
}

/* Detaching wakes a stopped thread as a signal would, which fails an epoll_wait that it was about
 * to begin. So each thread that is not asleep is brought to a stop between two calls. */
static int settle_thread(pid_t tid, long unused)
{
    (void)unused;
    if (patience <= 0 || status_field(tid, "\nState:\tS") >= 0 || ptrace(PTRACE_INTERRUPT, tid, 0, 0))
        return 0;
    for (struct syscall_info info; patience > 0 && is_alive(tid);) {
        if (ptrace(GET_SYSCALL_INFO, tid, sizeof info, &info) < 0) {
            patience--;
            usleep(POLL_MICROSECONDS);
        } else if (info.stop == AT_ENTRY) {
            ptrace(PTRACE_INTERRUPT, tid, 0, 0);
            ptrace(PTRACE_CONT, tid, 0, 0);
        } else {
            undo_interruption(tid);
            break;
        }
    }
    return 0;
}

/* A first thread that ended before we came has no tracer, though the others have. */
static int settle_process(pid_t pid, long unused)
{
    bool ours = status_field(pid, "\nTracerPid:") == getpid() || (!is_alive(pid) && (pid == root || descends_from(pid, root)));
    return ours ? each_thread(pid, settle_thread, unused) : 0;
}

static bool handle_next_child(void)
{
    int status;
    pid_t tid = waitpid(-1, &status, WNOHANG | __WALL);
    if (tid > 0)
        on_child(tid, status);
    return tid > 0;
}

/* Exiting detaches from every thread, and wakes none that is asleep. */
static _Noreturn void leave(void)
{
    leaving = true;
    for (int turn = 0; denied_count && turn < MOST_POLLS; turn++)
        if (!handle_next_child())
            usleep(POLL_MICROSECONDS);
    /* The dead too, whose parents would else be woken by SIGCHLD as we exit. */
    for (int turn = 0; turn < MOST_DRAINED && handle_next_child(); turn++) {}
    each_number("/proc", settle_process, 0);
    _exit(0);
}

static void on_signal(int signal)
{
    if (signal == GUARD_DIED || signal == SIGTERM)
        leave();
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
    /* Faultbox may itself be a descendant, when it was started from the target's shell. */
    bool ours = pid == getsid(0) || descends_from(pid, getsid(0)) || descends_from(getpid(), pid);
    bool wanted = pid == root ? !spare_root : descends_from(pid, root) && !ours;
    return wanted ? each_thread(pid, seize_thread, unused) : 0;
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
