/* Prints "label address" for places in itself, then waits for its input to close. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

static char zeroes[1 << 20];

__attribute__((noinline)) static void report(const char *label) {
    printf("%s %p\n", label, __builtin_return_address(0));
}

__attribute__((noinline)) static void hidden(void) {
    report("hidden");
    fflush(stdout);
}

/* A function of one byte, followed by code that belongs to no symbol. */
__asm__(".pushsection .text\n.globl tiny\n.type tiny, @function\n"
        "tiny: .byte 0\n.size tiny, 1\n.fill 15\n.popsection");
void tiny(void);

int main(void) {
    int runnable = PROT_READ | PROT_EXEC;
    hidden();
    printf("tiny %p\n", (void *)tiny);
    printf("malloc %p\n", (void *)malloc);
    printf("bss %p\n", (void *)&zeroes[sizeof zeroes - 1]);
    printf("heap %p\n", malloc(1));
    printf("stack %p\n", (void *)&runnable);
    printf("vdso %p\n", (void *)getauxval(AT_SYSINFO_EHDR));
    printf("jit %p\n", mmap(NULL, 4096, runnable, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    printf("shared_jit %p\n\n", mmap(NULL, 4096, runnable, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    fflush(stdout);
    return getchar() != EOF;
}
