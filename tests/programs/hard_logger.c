// hard_logger PORT [WORD...]: logs 1 GiB for each line that it is sent, and then answers.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void log_a_gigabyte(void) {
    static char block[1 << 20];
    memset(block, 'x', sizeof block);
    dprintf(1, "first words\n");
    for (int sent = 0; sent < 1024; sent++) {
        // The first half is one line, and the second has a line for each KiB.
        for (size_t at = 1023; sent == 512 && at < sizeof block; at += 1024) block[at] = '\n';
        if (write(1, block, sizeof block) != sizeof block) exit(2);
    }
    dprintf(1, "last words\n");
}

int main(int count, char **words) {
    if (count < 2) return 1;
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(atoi(words[1])), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 16)) return 1;
    for (char line[64];;) {
        int client = accept(listener, NULL, NULL);
        if (read(client, line, sizeof line) > 0) {
            log_a_gigabyte();
            dprintf(client, "ok\n");
        }
        close(client);
    }
}
