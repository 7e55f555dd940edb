#pragma once
#include <limits.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "messages.h"

#define SHIM_FAILED 125
#define PATH_ROOM (2 * PATH_MAX + 2)

/* channel.c */
extern int channel;
void send_message(const void *message, size_t length, int fd);
void send_failure(const char *attempt, int error);
_Noreturn void die(const char *attempt);

/* glob.c */
bool glob_matches(const char *glob, const char *path);

/* caller.c */
extern int proc;
void open_proc(void);
int read_operand(const struct seccomp_notif *call, struct operand operand, char *path);
int copy_descriptor(pid_t tid, int fd);
bool is_udp_socket(pid_t tid, int fd);

/* hide.c */
bool follow_exec(pid_t tid);
void finish_following(pid_t tid, int status);

/* notify.c */
void start_answering(int listener);
bool set_table(const void *message, size_t length);
void answer(const struct answer *message);
bool flush_reports(void);
void send_synced(void);

/* spawn.c */
pid_t spawn(const struct launch *launch, size_t length, char **command, bool own_session);
bool report_spawn_failure(void);

/* tree.c */
#define GUARD_DIED 64 /* The last real-time signal, which no service sends to its parent. */
void fork_guarded(bool isolate);
void signal_tree(int signal);
void kill_tree(void);
