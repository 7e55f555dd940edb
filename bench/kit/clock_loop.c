/* Prints the nanoseconds that one wall-clock read takes, and the time. A second argument makes it stay. */
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define READS 3000000

/* Of this thread's own time, which a busy machine does not stretch. */
static double spent(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **arguments)
{
    struct timespec precise;
    struct timeval day;
    int by_day = count > 1 && !strcmp(arguments[1], "gettimeofday");
    int by_second = count > 1 && !strcmp(arguments[1], "time");
    double start = spent();
    for (int read = 0; read < READS; read++)
        by_second ? time(NULL) : by_day ? gettimeofday(&day, NULL) : clock_gettime(CLOCK_REALTIME, &precise);
    printf("%f %ld\n", (spent() - start) / READS, time(NULL));
    fflush(stdout);
    if (count > 2)
        pause();
}
