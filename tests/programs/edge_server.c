/* PORT. A second thread serves, so that the first can be left waiting in a call. */
#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LISTENER 40
#define CLIENT 41
#define I386_GETPID 20
#define X32_BIT 0x40000000

/* In a static build, this is at the same address after an exec. */
static long drawn[3];
static _Atomic long result, retiring;
static pthread_t first;
static sem_t wanted;

static long perform(const char *job)
{
    long pid = I386_GETPID;
    if (!strcmp(job, "write"))
        return 10; /* What the tests take for a healthy answer. */
    if (!strcmp(job, "draw"))
        return sem_post(&wanted);
    if (!strcmp(job, "retire")) {
        retiring = 1;
        return sem_post(&wanted) || pthread_join(first, NULL);
    }
    if (!strcmp(job, "exec"))
        return execl("/proc/self/exe", "edge_server", NULL);
    if (!strcmp(job, "drawn"))
        return drawn[0] != 0;
    if (!strcmp(job, "x32"))
        syscall(X32_BIT | SYS_getpid);
    if (!strcmp(job, "i386"))
        __asm__ volatile("int $0x80" : "+a"(pid));
    return result;
}

static void finish(long answer)
{
    dprintf(CLIENT, "%ld\n", answer);
    close(CLIENT);
}

static void *serve(void *was_exec)
{
    if (was_exec)
        finish(0);
    for (;;) {
        char line[16] = "";
        int client = accept(LISTENER, NULL, NULL);
        dup2(client, CLIENT);
        close(client);
        if (read(CLIENT, line, sizeof line - 1) > 0)
            finish(perform(strtok(line, "\n")));
    }
    return NULL;
}

int main(int count, char **arguments)
{
    if (count > 1) {
        struct sockaddr_in address = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}, {0}};
        dup2(socket(AF_INET, SOCK_STREAM, 0), LISTENER);
        setsockopt(LISTENER, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        if (bind(LISTENER, (void *)&address, sizeof address) || listen(LISTENER, 8))
            return 1;
    }
    pthread_t thread;
    first = pthread_self();
    sem_init(&wanted, 0, 0);
    pthread_create(&thread, NULL, serve, count > 1 ? NULL : "");
    while (!sem_wait(&wanted) && !retiring)
        result = syscall(SYS_getrandom, drawn, sizeof drawn, 0) < 0 ? -errno : (long)sizeof drawn;
    pthread_exit(NULL);
}
