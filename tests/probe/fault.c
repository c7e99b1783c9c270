/* Injects one fault into a command or a child of it, from outside, with ptrace.
 *
 * strace can't aim this well. It counts calls for each process but injects into all of them, so the
 * parent's Nth write hides the child's. And it can't follow the runtime's second execution of
 * itself without also following the workload, runsc and QEMU.
 *
 * A step is "PROCESS NUMBER NTH": the Nth call with that number, in the process that appeared in
 * that place. Each step is added to LOG, up to "fault" where the chosen one is reached. */
#include "probe.h"
#include <elf.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

enum { PROCESSES = 64, NUMBERS = 1024 };

static struct { pid_t pid; int calls[NUMBERS]; } seen[PROCESSES];
static int chosen[3], error, log_file, fired;
static pid_t failing;
static struct stat program;

static int place_of(pid_t pid) {
    int place = 0;
    while (place < PROCESSES - 1 && seen[place].pid && seen[place].pid != pid) place++;
    seen[place].pid = pid;
    return place;
}

/* At a call's entry, has the kernel skip it. At its exit, sets the result. */
static void fail_call(pid_t pid, int at_entry) {
    struct user_regs_struct registers;
    struct iovec all = {&registers, sizeof registers};
    ptrace(PTRACE_GETREGSET, pid, NT_PRSTATUS, &all);
#ifdef __x86_64__
    if (at_entry) registers.orig_rax = -1;
    else registers.rax = -error;
#else
    if (at_entry) ptrace(PTRACE_SETREGSET, pid, NT_ARM_SYSTEM_CALL, &(struct iovec){&(int){-1}, sizeof(int)});
    else registers.regs[0] = -error;
#endif
    ptrace(PTRACE_SETREGSET, pid, NT_PRSTATUS, &all);
}

static void at_call(pid_t pid) {
    struct __ptrace_syscall_info call;
    if (pid == failing) {
        fail_call(pid, 0);
        failing = 0;
    }
    if (fired || ptrace(PTRACE_GET_SYSCALL_INFO, pid, sizeof call, &call) < 0) return;
    if (call.op != PTRACE_SYSCALL_INFO_ENTRY || call.entry.nr >= NUMBERS) return;
    int place = place_of(pid), step[3] = {place, call.entry.nr, ++seen[place].calls[call.entry.nr]};
    dprintf(log_file, "%d %d %d\n", step[0], step[1], step[2]);
    if (memcmp(step, chosen, sizeof step)) return;
    fired = dprintf(log_file, "fault\n");
    if (error) fail_call(failing = pid, 1);
    else kill(pid, SIGKILL);
}

static int runs_program(pid_t pid) {
    char link[32];
    struct stat now;
    snprintf(link, sizeof link, "/proc/%d/exe", pid);
    return stat(link, &now) == 0 && now.st_dev == program.st_dev && now.st_ino == program.st_ino;
}

static void follow(void) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, __WALL)) > 0;) {
        if (!WIFSTOPPED(status)) continue;
        int event = status >> 16, is_call = WSTOPSIG(status) == (SIGTRAP | 0x80);
        if (is_call) at_call(pid);
        int leaves = (fired && pid != failing) || (event == PTRACE_EVENT_EXEC && !runs_program(pid));
        ptrace(leaves ? PTRACE_DETACH : PTRACE_SYSCALL, pid, 0, is_call || event ? 0 : WSTOPSIG(status));
    }
}

/* This process becomes the command, and the tracer is an orphan, so that the command's caller sees
 * its status while the container that it made is still being traced. */
int fault(char **args) {
    int ready[2];
    pid_t command = getpid();
    log_file = must(open(args[0], O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644), args[0]);
    sscanf(args[1], "%d %d %d", chosen, chosen + 1, chosen + 2);
    error = atoi(args[2]);
    must(stat(args[3], &program), args[3]);
    must(pipe2(ready, O_CLOEXEC), "pipe");
    if (must(fork(), "fork") == 0) {
        if (must(fork(), "fork")) _exit(0);
        long options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE;
        must(ptrace(PTRACE_SEIZE, command, 0, options), "trace the command");
        must(write(ready[1], "", 1), "write");
        for (int fd = 0; fd < 3; fd++) close(fd);
        follow();
        _exit(0);
    }
    close(ready[1]);
    must(wait(NULL), "wait");
    if (read(ready[0], &(char){0}, 1) != 1) return 99;
    return must(execv(args[3], args + 3), args[3]);
}
