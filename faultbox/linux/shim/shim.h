#pragma once
#include <limits.h>
#include <linux/audit.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "messages.h"

#define SHIM_FAILED 125
#define PATH_ROOM (2 * PATH_MAX + 2)

#if defined __x86_64__
#define NATIVE_ARCH AUDIT_ARCH_X86_64
#elif defined __aarch64__
#define NATIVE_ARCH AUDIT_ARCH_AARCH64
#endif

/* Marks the calls of the x32 ABI, which has the native architecture but numbers of its own. */
#define X32_BIT 0x40000000

/* What differs between the ways in which the shim is used. */
struct role {
    void (*on_child)(pid_t pid, int status);
    void (*on_signal)(int signal);
    /* Faultbox has hung up, or has stopped answering. */
    void (*on_hang_up)(void);
    bool (*on_launch)(const struct launch *message, size_t length);
    void (*on_caller)(void);
    /* The process is not Faultbox's own, so it must never wait long for Faultbox. */
    bool impatient;
};

/* serve.c */
extern int door;
void block_signals(bool all);
void greet(const struct role *role, const uint8_t *filtered);
_Noreturn void serve(const struct role *role);

/* launched.c, wrapped.c, tracer.c, watchdog.c, poke.c */
_Noreturn void run_launched(char **command, bool isolate, bool in_container);
_Noreturn void run_wrapped(char **command, char *syscalls);
_Noreturn void run_tracer(pid_t root, bool spare_root);
_Noreturn void run_watchdog(void);
_Noreturn void run_poke(pid_t pid, char **pokes);

/* channel.c */
extern int channel;
void send_message(const void *message, size_t length, int fd);
void send_failure(const char *attempt, int error);
void break_off(const char *attempt, int error);
_Noreturn void die(const char *attempt);

/* glob.c */
bool glob_matches(const char *glob, const char *path);

/* caller.c */
extern int proc;
void open_proc(void);
long status_field(pid_t tid, const char *field);
int read_operand(const struct seccomp_notif *call, struct operand operand, char *path);
int copy_descriptor(pid_t tid, int fd);
bool is_udp_socket(pid_t tid, int fd);

/* table.c. These two are set by whatever brings the calls, and fail if the caller is gone. */
extern bool (*respond)(uint64_t id, bool proceed, int error, int64_t value);
extern bool (*is_blocked)(uint64_t id);
void decide(const struct seccomp_notif *call);
bool set_table(const void *message, size_t length);
void answer(const struct answer *message);
bool is_waiting(uint64_t id);
void forget_questions(uint32_t low_half);
bool flush_reports(void);
void send_synced(void);
void forget_run(void);

/* listener.c */
void start_answering(int listener);

/* hide.c */
bool follow_exec(pid_t tid);
void finish_following(pid_t tid, int status);

/* registers.c */
uint64_t program_counter(pid_t tid);
bool set_result(pid_t tid, int64_t result, bool skip_call);
void undo_interruption(pid_t tid);

/* spawn.c */
enum spawn_flags { OWN_SESSION = 1, WITHOUT_PTRACE = 2 };
pid_t spawn(const struct launch *launch, size_t length, char **command, enum spawn_flags flags);
bool report_spawn_failure(void);

/* tree.c */
#define GUARD_DIED 64 /* The last real-time signal, which no service sends to its parent. */
void fork_guarded(bool isolate, bool kill_if_stopped);
int each_number(const char *folder, int (*visit)(pid_t number, long context), long context);
int each_thread(pid_t pid, int (*visit)(pid_t tid, long context), long context);
bool descends_from(pid_t pid, pid_t root);
void signal_tree(int signal);
void kill_tree(void);
