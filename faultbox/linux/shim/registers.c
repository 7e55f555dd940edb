/* The registers of a thread that ptrace has stopped. */
#include <elf.h>
#include <errno.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>

#include "shim.h"

#define RESTART_UNLESS_HANDLED 514 /* The kernel's ERESTARTNOHAND. */

static bool transfer(int request, pid_t tid, int set, void *registers, size_t size)
{
    return !ptrace(request, tid, set, &(struct iovec){registers, size});
}

#define GET(tid, registers) transfer(PTRACE_GETREGSET, tid, NT_PRSTATUS, &registers, sizeof registers)
#define SET(tid, registers) transfer(PTRACE_SETREGSET, tid, NT_PRSTATUS, &registers, sizeof registers)

#ifdef __x86_64__

uint64_t program_counter(pid_t tid)
{
    struct user_regs_struct registers;
    return GET(tid, registers) ? registers.rip : 0;
}

/* Both in one write: if we were killed between two, the caller would get a stray ENOSYS. */
bool set_result(pid_t tid, int64_t result, bool skip_call)
{
    struct user_regs_struct registers;
    if (!GET(tid, registers))
        return false;
    registers.rax = result;
    if (skip_call)
        registers.orig_rax = -1;
    return SET(tid, registers);
}

/* Stopping a thread makes calls such as epoll_wait fail with EINTR. This restarts them instead. */
void undo_interruption(pid_t tid)
{
    struct user_regs_struct registers;
    if (GET(tid, registers) && (long)registers.rax == -EINTR && (long)registers.orig_rax >= 0
        && registers.orig_rax != SYS_close && registers.orig_rax != SYS_connect)
        set_result(tid, -RESTART_UNLESS_HANDLED, false);
}

#else

uint64_t program_counter(pid_t tid)
{
    struct user_regs_struct registers;
    return GET(tid, registers) ? registers.pc : 0;
}

bool set_result(pid_t tid, int64_t result, bool skip_call)
{
    struct user_regs_struct registers;
    if (!GET(tid, registers)
        || (skip_call && !transfer(PTRACE_SETREGSET, tid, NT_ARM_SYSTEM_CALL, &(int){-1}, sizeof(int))))
        return false;
    registers.regs[0] = result;
    return SET(tid, registers);
}

/* The kernel has already decided against a restart by the time that the thread stops. */
void undo_interruption(pid_t tid) { (void)tid; }

#endif
