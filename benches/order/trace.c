// trace BINARY CMD...: runs CMD, and prints the address of each function of BINARY when a process
// first enters it. The addresses of all its functions come on standard input, in hexadecimal.
//
// It overwrites the first byte of each with a breakpoint, so BINARY must be a copy. x86-64 only.
#define _GNU_SOURCE
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRY(call) ((call) < 0 ? err(1, "%s", #call) : (void)0)

static unsigned char *original;

static unsigned long file_offset(unsigned long address) {
    Elf64_Ehdr *elf = (Elf64_Ehdr *)original;
    Elf64_Phdr *segment = (Elf64_Phdr *)(original + elf->e_phoff);
    for (int left = elf->e_phnum; left > 0; left--, segment++)
        if (segment->p_type == PT_LOAD && address - segment->p_vaddr < segment->p_filesz)
            return address - segment->p_vaddr + segment->p_offset;
    errx(1, "%lx is not in the binary", address);
}

static void plant_breakpoints(const char *binary) {
    int file = open(binary, O_RDWR);
    TRY(file);
    off_t size = lseek(file, 0, SEEK_END);
    original = malloc(size);
    TRY(pread(file, original, size, 0));
    for (unsigned long address; scanf("%lx", &address) == 1;)
        TRY(pwrite(file, "\xcc", 1, file_offset(address)));
    close(file);
}

static unsigned long load_address(pid_t pid) {
    char path[40];
    snprintf(path, sizeof path, "/proc/%d/auxv", pid);
    Elf64_auxv_t entries[64] = {0};
    int file = open(path, O_RDONLY);
    TRY(read(file, entries, sizeof entries));
    close(file);
    for (Elf64_auxv_t *entry = entries; entry->a_type; entry++)
        if (entry->a_type == AT_ENTRY) return entry->a_un.a_val - ((Elf64_Ehdr *)original)->e_entry;
    errx(1, "%s has no entry point", path);
}

static void note_and_restore(pid_t pid) {
    struct user_regs_struct registers;
    if (ptrace(PTRACE_GETREGS, pid, 0, &registers) < 0) return;
    unsigned long address = --registers.rip - load_address(pid);
    printf("%016lx\n", address);
    long word = ptrace(PTRACE_PEEKTEXT, pid, registers.rip, 0);
    TRY(ptrace(PTRACE_POKETEXT, pid, registers.rip, (word & ~0xffL) | original[file_offset(address)]));
    TRY(ptrace(PTRACE_SETREGS, pid, 0, &registers));
}

int main(int argc, char **argv) {
    if (argc < 3) errx(2, "usage: trace BINARY CMD...");
    plant_breakpoints(argv[1]);
    pid_t first = fork();
    if (first == 0) {
        dup2(2, 1);
        raise(SIGSTOP);
        TRY(execvp(argv[2], argv + 2));
    }
    int status, result = 1;
    waitpid(first, &status, WUNTRACED);
    long follow = PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC;
    TRY(ptrace(PTRACE_SEIZE, first, 0, follow));
    kill(first, SIGCONT);
    for (pid_t pid; (pid = waitpid(-1, &status, __WALL)) > 0;) {
        if (!WIFSTOPPED(status)) {
            if (pid == first) result = status != 0;
            continue;
        }
        int signal = status >> 16 ? 0 : WSTOPSIG(status);
        if (signal == SIGTRAP) note_and_restore(pid);
        ptrace(PTRACE_CONT, pid, 0, signal == SIGTRAP ? 0 : signal);
    }
    return result;
}
