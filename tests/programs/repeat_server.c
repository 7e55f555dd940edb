// repeat_server PORT: answers one line on each connection.
//   one, two: writes to that many files, a thread for each, and answers which writes failed.
//   count: appends to ./runs, which outlives a test, and answers its new size.
//   drift: counts, and from the third count on writes to its journal twice instead of once.
//   stall: counts, and from the second count on creates ./stalled and never answers.
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WRITES = 32 };

struct job {
    const char *file;
    int writes;
    char marks[WRITES + 1];
};

static void *fill(void *argument) {
    struct job *job = argument;
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTBOX_DATA_DIR"), job->file);
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
    for (int index = 0; index < job->writes; index++)
        job->marks[index] = write(fd, "x", 1) == 1 ? '.' : 'E';
    close(fd);
    return NULL;
}

static int count(void) {
    int fd = open("runs", O_WRONLY | O_CREAT | O_APPEND, 0600);
    int size = write(fd, "x", 1) == 1 ? lseek(fd, 0, SEEK_CUR) : -1;
    close(fd);
    return size;
}

static void serve(int client, const char *verb) {
    struct job first = {"a.log", WRITES, ""}, second = {"b.log", WRITES, ""};
    if (!strcmp(verb, "one")) {
        fill(&first);
        dprintf(client, "%s\n", first.marks);
    } else if (!strcmp(verb, "two")) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, fill, &second)) _exit(1);
        fill(&first);
        pthread_join(thread, NULL);
        dprintf(client, "%s %s\n", first.marks, second.marks);
    } else if (!strcmp(verb, "count")) {
        dprintf(client, "%d\n", count());
    } else if (!strcmp(verb, "drift")) {
        fill(&(struct job){"journal.log", count() < 3 ? 1 : 2, ""});
        dprintf(client, "ok\n");
    } else if (!strcmp(verb, "stall")) {
        if (count() > 1) {
            close(creat("stalled", 0600));
            for (;;) pause();
        }
        dprintf(client, "ok\n");
    }
}

int main(int words_count, char **words) {
    if (words_count < 2) return 2;
    // The first allocation asks the kernel for entropy, so it comes before readiness.
    void *volatile first = malloc(1);
    free(first);
    signal(SIGPIPE, SIG_IGN);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(atoi(words[1])),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 16)) {
        perror("listen");
        return 1;
    }
    for (;;) {
        char line[64];
        size_t used = 0;
        int client = accept(listener, NULL, NULL);
        while (used + 1 < sizeof line && read(client, line + used, 1) == 1 && line[used] != '\n')
            used++;
        line[used] = 0;
        serve(client, line);
        close(client);
    }
}
