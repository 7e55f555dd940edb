/* Serves lines of "WHAT COUNT", each from a function of its own. `leak_reader wall COUNT` only reads. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REPEAT(name, call) \
    __attribute__((noipa)) void name(long count) { while (count--) if ((call) < 0) abort(); }
#define THREADS 16

static int device;
static struct timespec now;
static char bytes[16];

REPEAT(read_wall, clock_gettime(CLOCK_REALTIME, &now))
REPEAT(read_coarse, clock_gettime(CLOCK_REALTIME_COARSE, &now))
REPEAT(read_day, gettimeofday((struct timeval *)&now, NULL))
REPEAT(read_seconds, time(NULL))
REPEAT(read_raw, syscall(SYS_clock_gettime, CLOCK_REALTIME, &now))
REPEAT(read_monotonic, clock_gettime(CLOCK_MONOTONIC, &now))
REPEAT(read_cpu, clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now))
REPEAT(draw, getrandom(bytes, sizeof bytes, 0))
REPEAT(draw_device, read(device, bytes, sizeof bytes))

static void *work(void *count)
{
    read_wall((long)count);
    read_monotonic((long)count);
    return NULL;
}

static void in_threads(long count)
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, work, (void *)count))
            abort();
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

static void in_child(long count, int exec)
{
    int status;
    if (!fork()) {
        char text[24];
        snprintf(text, sizeof text, "%ld", count);
        if (exec)
            _exit(execl("/proc/self/exe", "leak_reader", "wall", text, NULL));
        work((void *)count);
        _exit(0);
    }
    if (wait(&status) < 0 || status)
        abort();
}

static void after_fork(long count) { in_child(count, 0); }
static void after_exec(long count) { in_child(count, 1); }

static const struct { const char *name; void (*run)(long); } jobs[] = {
    {"wall", read_wall}, {"coarse", read_coarse}, {"day", read_day}, {"seconds", read_seconds},
    {"raw", read_raw}, {"monotonic", read_monotonic}, {"cpu", read_cpu}, {"draw", draw},
    {"device", draw_device}, {"threads", in_threads}, {"fork", after_fork}, {"exec", after_exec},
};

int main(int argc, char **argv)
{
    /* The first allocation makes glibc draw its key. */
    void *volatile memory = malloc(1);
    free(memory);
    if (argc == 3)
        return work((void *)atol(argv[2])) != NULL;
    device = open("/dev/urandom", O_RDONLY);
    read_wall(3);
    draw(2);
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 8))
        return 1;
    for (;;) {
        char line[64] = "", name[16];
        long count;
        int peer = accept(listener, NULL, NULL);
        if (read(peer, line, sizeof line - 1) > 0 && sscanf(line, "%15s %ld", name, &count) == 2)
            for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++)
                if (!strcmp(name, jobs[i].name)) {
                    jobs[i].run(count);
                    dprintf(peer, "done\n");
                }
        close(peer);
    }
}
