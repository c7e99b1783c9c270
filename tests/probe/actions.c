/* Single operations that a tier allows or denies. Each is harmless when it succeeds. */
#include "probe.h"
#include <linux/bpf.h>
#include <linux/io_uring.h>
#include <linux/keyctl.h>
#include <linux/perf_event.h>
#include <linux/sched.h>
#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#define ACTION(name) static long do_##name(const char *arg __attribute__((unused)))

static long leave_if_child(long pid) {
    if (pid == 0) _exit(0);
    return pid;
}

ACTION(read) { return open(arg, O_RDONLY); }
ACTION(write) { return open(arg, O_WRONLY | O_CREAT, 0644); }
ACTION(mkdir) { return mkdir(arg, 0755); }
ACTION(mknod) { return mknod(arg, S_IFCHR | 0600, makedev(1, 3)); }
ACTION(mount) { return mount("tmpfs", arg, "tmpfs", 0, NULL); }
ACTION(remount) { return mount(NULL, arg, NULL, MS_REMOUNT | MS_BIND, NULL); }
ACTION(chroot) { return chroot("/"); }
ACTION(setuid) { return setuid(atoi(arg)); }
ACTION(socket) { return socket(atoi(arg), SOCK_DGRAM, 0); }
ACTION(ptrace) { return ptrace(PTRACE_TRACEME, 0, NULL, NULL); }
ACTION(userns) { return unshare(CLONE_NEWUSER); }
ACTION(clone_userns) { return leave_if_child(syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0)); }
ACTION(keyring) { return syscall(SYS_keyctl, KEYCTL_GET_KEYRING_ID, KEY_SPEC_PROCESS_KEYRING, 1); }
ACTION(userfaultfd) { return syscall(SYS_userfaultfd, 1 /* UFFD_USER_MODE_ONLY */); }
ACTION(trace) { return ptrace(PTRACE_SEIZE, atoi(arg), NULL, NULL); }
ACTION(create_set_id) { return open(arg, O_WRONLY | O_CREAT, 06755); }

/* CAP_CHOWN, permitted, in revision 2 of the format. */
ACTION(file_capability) { return setxattr(arg, "security.capability", (unsigned[5]){0x02000000, 1}, 20, 0); }

/* These three draw on counts that the kernel keeps for each user. */
ACTION(inotify) { return inotify_init(); }

ACTION(queue_signal) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    return sigqueue(getpid(), SIGRTMIN, (union sigval){0});
}

ACTION(large_pipe) {
    int ends[2];
    return pipe(ends) ?: fcntl(ends[0], F_SETPIPE_SZ, 1 << 20);
}

int use_up(char **args __attribute__((unused))) {
    long (*const draws[])(const char *) = {do_large_pipe, do_queue_signal, do_inotify};
    for (size_t i = 0; i < COUNT(draws); i++)
        for (int count = 0; count < 10000 && draws[i](NULL) >= 0;) count++;
    puts("used up");
    return pause();
}

/* FD/NAME: open NAME beneath an inherited folder. */
ACTION(read_at) { return openat(atoi(arg), strchr(arg, '/') + 1, O_RDONLY); }

ACTION(clone3_userns) {
    struct clone_args args = {.flags = CLONE_NEWUSER, .exit_signal = SIGCHLD};
    return leave_if_child(syscall(SYS_clone3, &args, sizeof args));
}

ACTION(io_uring) {
    struct io_uring_params params = {0};
    return syscall(SYS_io_uring_setup, 1, &params);
}

ACTION(bpf) {
    union bpf_attr map = {.map_type = BPF_MAP_TYPE_ARRAY, .key_size = 4, .value_size = 4, .max_entries = 1};
    return syscall(SYS_bpf, BPF_MAP_CREATE, &map, sizeof map);
}

ACTION(perf) {
    struct perf_event_attr clock = {.size = sizeof clock, .type = PERF_TYPE_SOFTWARE, .exclude_kernel = 1};
    return syscall(SYS_perf_event_open, &clock, 0, -1, -1, 0);
}

/* getpid through the 32-bit entry point. */
ACTION(i386) {
    long result = -ENOSYS;
#ifdef __x86_64__
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(20L) : "r8", "r9", "r10", "r11", "memory");
#endif
    errno = -(int)result;
    return (int)result;
}

#define ENTRY(name) {#name, do_##name}
static const struct {
    const char *name;
    long (*run)(const char *);
} actions[] = {
    ENTRY(read),    ENTRY(write),  ENTRY(mkdir),        ENTRY(mknod),         ENTRY(mount),
    ENTRY(remount), ENTRY(chroot), ENTRY(setuid),       ENTRY(socket),        ENTRY(ptrace),
    ENTRY(userns),  ENTRY(bpf),    ENTRY(clone_userns), ENTRY(clone3_userns), ENTRY(userfaultfd),
    ENTRY(keyring), ENTRY(perf),   ENTRY(read_at),      ENTRY(io_uring),      ENTRY(i386),
    ENTRY(trace),   ENTRY(inotify), ENTRY(create_set_id), ENTRY(file_capability), ENTRY(queue_signal),
    ENTRY(large_pipe),
};

static void try_one(const char *request) {
    size_t length = strcspn(request, ":");
    for (size_t i = 0; i < COUNT(actions); i++)
        if (strlen(actions[i].name) == length && !strncmp(request, actions[i].name, length)) {
            printf("%s=%s\n", request, outcome(actions[i].run(request + length + !!request[length])));
            _exit(0);
        }
    errno = EINVAL;
    must(-1, request);
}

/* Each in a child, so that one can't affect the next, and a filter that kills is reported too. */
int try_actions(char **args) {
    for (int status; *args; args++) {
        pid_t child = must(fork(), "fork");
        if (child == 0) try_one(*args);
        must(waitpid(child, &status, 0), "wait");
        if (WIFSIGNALED(status)) printf("%s=SIG%s\n", *args, sigabbrev_np(WTERMSIG(status)));
        else if (WEXITSTATUS(status)) return WEXITSTATUS(status);
    }
    return 0;
}

int raw_syscall(char **args) {
    unsigned long n[7] = {0};
    for (size_t i = 0; i < COUNT(n) && args[i]; i++) n[i] = strtoul(args[i], NULL, 0);
    puts(outcome(syscall(n[0], n[1], n[2], n[3], n[4], n[5], n[6])));
    return 0;
}

int notify(char **args) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, getenv("NOTIFY_SOCKET") ?: "", sizeof address.sun_path - 1);
    int sender = must(socket(AF_UNIX, SOCK_DGRAM, 0), "socket");
    must(sendto(sender, args[0], strlen(args[0]), 0, (struct sockaddr *)&address, sizeof address), "sendto");
    return 0;
}
