/* Takes the vDSO out of a new program's auxiliary vector, so that it makes real syscalls.
 * libc reads the vector before its first syscall, so this must happen at the exec itself. */
#include <elf.h>
#include <errno.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "shim.h"

bool follow_exec(pid_t tid)
{
    return !ptrace(PTRACE_SEIZE, tid, 0, PTRACE_O_TRACEEXEC);
}

static uint64_t peek(pid_t tid, uint64_t address)
{
    errno = 0;
    uint64_t word = ptrace(PTRACE_PEEKDATA, tid, address, 0);
    return errno ? 0 : word;
}

static void hide_vdso(pid_t tid)
{
    const int get_syscall_info = 0x420e;
    struct { uint64_t head, ip, sp; } info = {0};
    ptrace(get_syscall_info, tid, sizeof info, &info);
    /* The stack holds argc, argv and envp, each list ended by a null, and then the vector. */
    uint64_t at = info.sp + 8 * (peek(tid, info.sp) + 2);
    while (peek(tid, at))
        at += 8;
    for (at += 8; peek(tid, at) != AT_NULL; at += 16)
        if (peek(tid, at) == AT_SYSINFO_EHDR)
            ptrace(PTRACE_POKEDATA, tid, at, AT_IGNORE);
}

void finish_following(pid_t tid, int status)
{
    int event = status >> 16;
    if (event == PTRACE_EVENT_EXEC)
        hide_vdso(tid);
    ptrace(PTRACE_DETACH, tid, 0, event ? 0 : WSTOPSIG(status));
}
