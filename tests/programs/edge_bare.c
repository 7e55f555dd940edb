/* A program without libc. With an argument it sleeps. Otherwise it exits, and unless it was built
 * with -m32, first reads the wall clock through the vDSO if there is one. */
#ifdef __i386__
enum { EXIT = 1, PAUSE = 29 };
#define CALL(number) __asm__ volatile("mov %0, %%eax; int $0x80" ::"i"(number), "b"(0) : "eax")
__asm__(".globl _start; _start: push %esp; call start");
#else
#include <elf.h>
enum { EXIT = 60, PAUSE = 34, TIME = 201 };
#define CALL(number) __asm__ volatile("mov %0, %%eax; syscall" ::"i"(number), "D"(0) : "rax", "rcx", "r11")
__asm__(".globl _start; _start: mov %rsp, %rdi; call start");

static long read_clock(char *vdso)
{
    Elf64_Shdr *sections = (void *)(vdso + ((Elf64_Ehdr *)vdso)->e_shoff), *table = sections;
    while (table->sh_type != SHT_DYNSYM)
        table++;
    for (Elf64_Sym *symbol = (void *)(vdso + table->sh_offset);; symbol++) {
        const char *name = vdso + sections[table->sh_link].sh_offset + symbol->st_name;
        for (const char *wanted = "__vdso_time"; *name++ == *wanted;)
            if (!*wanted++)
                return ((long (*)(long *))(vdso + symbol->st_value))(0);
    }
}
#endif

void start(long *stack)
{
    while (*stack > 1)
        CALL(PAUSE);
#ifndef __i386__
    for (stack += *stack + 2; *stack++;) {}
    while (*stack != AT_NULL && *stack != AT_SYSINFO_EHDR)
        stack += 2;
    if (*stack == AT_NULL)
        CALL(TIME);
    else
        read_clock((char *)stack[1]);
#endif
    CALL(EXIT);
}
