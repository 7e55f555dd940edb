/* For each line, writes to a file from itself, a thread and a child, and answers the errnos. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static int put(void)
{
    int file = open("tree.log", O_WRONLY | O_CREAT, 0600);
    int error = write(file, "x", 1) < 0 ? errno : 0;
    close(file);
    return error;
}

static void *put_in_thread(void *error)
{
    *(int *)error = put();
    return NULL;
}

int main(int count, char **arguments)
{
    if (count == 1)
        return put();
    struct sockaddr_in address = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(server, (void *)&address, sizeof address) || listen(server, 8))
        return 1;
    for (int client; (client = accept(server, NULL, NULL)) >= 0; close(client)) {
        char line[128];
        if (recv(client, line, sizeof line, 0) <= 0)
            continue;
        pthread_t thread;
        int in_thread, status;
        pthread_create(&thread, NULL, put_in_thread, &in_thread);
        pthread_join(thread, NULL);
        if (!fork()) {
            setsid();
            execl(arguments[0], arguments[0], NULL);
            _exit(255);
        }
        wait(&status);
        int length = sprintf(line, "uid=%u main=%d thread=%d child=%d\n", getuid(), put(), in_thread, WEXITSTATUS(status));
        send(client, line, length, 0);
    }
    return 1;
}
