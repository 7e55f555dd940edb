/* bare_notify [-p] COMMAND...: the least that seccomp-notify can cost. Lets every write through.
 * With -p it first reads the path of the write's descriptor, as any rule on paths must. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **arguments)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_write, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    volatile int *listener = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (count < 2)
        return 2;
    int reads_paths = !strcmp(arguments[1], "-p");
    arguments += reads_paths;
    pid_t child = syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
    if (!child) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        *listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &(struct sock_fprog){4, code});
        return execv(arguments[1], arguments + 1);
    }
    while (!*listener)
        usleep(100);
    ioctl(*listener, SECCOMP_IOW(4, __u64), 1UL); /* Wake up on the same CPU. */
    char name[32], path[4096];
    sprintf(name, "/proc/%d/fd", child);
    for (int folder = open(name, O_PATH);;) {
        struct seccomp_notif call = {0};
        if (ioctl(*listener, SECCOMP_IOCTL_NOTIF_RECV, &call))
            return 1;
        if (reads_paths && (sprintf(name, "%d", (int)call.data.args[0]), readlinkat(folder, name, path, sizeof path) < 0))
            return 1;
        ioctl(*listener, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){call.id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE});
    }
}
