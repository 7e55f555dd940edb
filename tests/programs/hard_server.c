// hard_server PORT [WORD...]: forks all the time, and answers each line with how many children
// have written to "journal" and how many were refused, once 100 more have ended.
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_int written, refused;

// At most 500 rounds a second. Each also leaves an orphan for someone else to reap.
static void *keep_forking(void *unused) {
    int journal = creat("journal", 0600), status;
    for (;; usleep(2000)) {
        pid_t child = fork();
        if (!child) _exit(fork() ? write(journal, "x", 1) != 1 : usleep(20000));
        if (child < 0 || waitpid(child, &status, 0) < 0) exit(1);
        ++*(status ? &refused : &written);
    }
    return unused;
}

int main(int count, char **words) {
    if (count < 2) return 1;
    pthread_t thread;
    pthread_create(&thread, NULL, keep_forking, NULL);
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(atoi(words[1])), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 16)) return 1;
    for (char line[64];;) {
        int client = accept(listener, NULL, NULL);
        if (read(client, line, sizeof line) > 0) {
            for (int goal = written + refused + 100; written + refused < goal;) usleep(1000);
            dprintf(client, "%d %d\n", written, refused);
        }
        shutdown(client, SHUT_RDWR);
        close(client);
    }
}
