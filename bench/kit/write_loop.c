/* write_loop PORT FILE: for each line "N" that it is sent, writes N times and answers ns a call. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

int main(int count, char **arguments)
{
    if (count != 3)
        return 2;
    struct sockaddr_in address = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    int server = socket(AF_INET, SOCK_STREAM, 0), file = creat(arguments[2], 0600);
    setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (file < 0 || bind(server, (void *)&address, sizeof address) || listen(server, 8))
        return 1;
    for (int client; (client = accept(server, NULL, NULL)) >= 0; close(client)) {
        char line[64] = "";
        long calls = recv(client, line, sizeof line - 1, 0) > 0 ? atol(line) : 0, failed = 0;
        if (calls <= 0)
            continue;
        long start = now();
        for (long i = 0; i < calls; i++)
            failed += write(file, "x", 1) < 0;
        send(client, line, sprintf(line, "%ld %ld\n", (now() - start) / calls, failed), 0);
    }
    return 1;
}
