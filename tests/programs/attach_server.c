/* A server to attach to: PORT JOURNAL. It does the job on each line, and answers with the result. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int journal, *interruptions;
static char *program;

static int outcome(long result) { return result < 0 ? -errno : result; }
static int append(void) { return outcome(write(journal, "0123456789", 10)); }

/* Appends whenever it is asked to on this socket. */
static void *work(void *socket)
{
    for (int result; recv((long)socket, &result, sizeof result, 0) > 0;) {
        result = append();
        send((long)socket, &result, sizeof result, 0);
    }
    return NULL;
}

/* Begins one short wait after another. */
static void *fidget(void *unused)
{
    struct epoll_event event;
    for (int poller = epoll_create1(0);;)
        if (epoll_pwait2(poller, &event, 1, &(struct timespec){0, 50000}, NULL))
            ++*interruptions;
    return unused;
}

/* Returns the process that holds the new threads. A forked one ends its first thread. */
static int start_fidgeting(int forked)
{
    pid_t child = forked ? fork() : 0;
    if (child)
        return child;
    for (int i = 0; i < 4; i++)
        pthread_create(&(pthread_t){0}, NULL, fidget, NULL);
    if (forked) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        syscall(SYS_exit, 0);
    }
    return getpid();
}

static int start_worker(int forked)
{
    int pair[2];
    pthread_t thread;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    if (!forked) {
        pthread_create(&thread, NULL, work, (void *)(long)pair[1]);
    } else if (fork()) {
        close(pair[1]);
    } else {
        close(pair[0]);
        prctl(PR_SET_NAME, "worker");
        work((void *)(long)pair[1]);
        _exit(0);
    }
    return pair[0];
}

static int ask(int worker)
{
    int result = 0;
    send(worker, &result, sizeof result, 0);
    recv(worker, &result, sizeof result, 0);
    return result;
}

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
}

static int dial(int port)
{
    struct sockaddr_in address = loopback(port);
    int peer = socket(AF_INET, SOCK_STREAM, 0);
    int result = outcome(connect(peer, (void *)&address, sizeof address));
    close(peer);
    return result;
}

static __attribute__((noinline)) int read_wall(int times)
{
    struct timespec now;
    int done = 0;
    while (times--)
        done += !clock_gettime(CLOCK_REALTIME, &now) && now.tv_sec > 1000000000;
    return done;
}

static int draw(int times)
{
    int done = 0;
    for (char byte; times--;)
        done += getrandom(&byte, 1, 0);
    return done;
}

static int run_again(void)
{
    int status;
    pid_t child = fork();
    if (!child)
        _exit(execl(program, program, NULL));
    waitpid(child, &status, 0);
    return status;
}

static int perform(const char *job, int number, int old_thread, int old_child)
{
#define JOB(name, result) if (!strcmp(job, name)) return result
    JOB("write", append());
    JOB("old-thread", ask(old_thread));
    JOB("old-child", ask(old_child));
    JOB("new-thread", ask(start_worker(0)));
    JOB("new-child", ask(start_worker(1)));
    JOB("size", lseek(journal, 0, SEEK_END));
    JOB("chdir", outcome(chdir(".")));
    JOB("dial", dial(number));
    JOB("wall", read_wall(number));
    JOB("draw", draw(number));
    JOB("exec", run_again());
    JOB("fidget", start_fidgeting(number));
    JOB("interruptions", *interruptions);
    if (!strcmp(job, "exit"))
        exit(number);
    return 0;
}

int main(int count, char **arguments)
{
    if (count < 3)
        return 0;
    program = arguments[0];
    interruptions = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    journal = open(arguments[2], O_WRONLY | O_CREAT | O_APPEND, 0600);
    struct sockaddr_in address = loopback(atoi(arguments[1]));
    int listener = socket(AF_INET, SOCK_STREAM, 0), poller = epoll_create1(0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (journal < 0 || bind(listener, (void *)&address, sizeof address))
        return perror("start"), 1;
    int old_child = start_worker(1), old_thread = start_worker(0);
    listen(listener, 64);
    epoll_ctl(poller, EPOLL_CTL_ADD, listener, &(struct epoll_event){.events = EPOLLIN});
    for (struct epoll_event event;;) {
        if (epoll_wait(poller, &event, 1, -1) < 0) {
            ++*interruptions;
            continue;
        }
        char line[64] = "", job[64] = "";
        int client = accept(listener, NULL, NULL), number = 0;
        if (recv(client, line, sizeof line - 1, 0) > 0) {
            sscanf(line, "%63s %d", job, &number);
            int length = sprintf(line, "%d\n", perform(job, number, old_thread, old_child));
            send(client, line, length, MSG_NOSIGNAL);
        }
        shutdown(client, SHUT_RDWR);
        close(client);
    }
}
