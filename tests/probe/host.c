/* Parts that run on the host's side of a test, and need calls that safe Rust doesn't offer. */
#include "probe.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

/* Does what an engine's shim does: adopts what CMD leaves running, and collects its status. The
 * caller gets CMD's own status at once, and each orphan's appears later as FOLDER/PID. */
int shim(char **args) {
    int result[2], status;
    unsigned char code = 99;
    must(pipe2(result, O_CLOEXEC), "pipe");
    if (must(fork(), "fork") > 0) {
        close(result[1]);
        must(read(result[0], &code, 1), "read");
        return code;
    }
    must(prctl(PR_SET_CHILD_SUBREAPER, 1), "subreaper");
    pid_t first = must(fork(), "fork");
    if (first == 0) must(execvp(args[1], args + 1), args[1]);
    for (int fd = 0; fd < 64; fd++)
        if (fd != result[1]) close(fd);
    for (pid_t ended; (ended = wait(&status)) > 0;) {
        char path[4096], text[8];
        code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        snprintf(path, sizeof path, "%s/%d", args[0], ended);
        snprintf(text, sizeof text, "%d", code);
        /* A symlink appears together with its content. */
        must(ended == first ? write(result[1], &code, 1) : symlink(text, path), path);
    }
    return 0;
}

/* Makes the real kernel answer as one that lacks some system calls. */
int without(char **args) {
    struct sock_filter code[64] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
    struct sock_fprog program = {1, code};
    for (char *number; program.len < 60 && (number = strsep(&args[0], ","));) {
        code[program.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, atoi(number), 0, 1);
        code[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS);
    }
    code[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    must(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program), "seccomp");
    return must(execvp(args[1], args + 1), args[1]);
}

/* Prints "listening", then the runtime's message, and fails every notified call with ERRNO. */
int agent(char **args) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, args[0], sizeof address.sun_path - 1);
    int server = must(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
    must(bind(server, (struct sockaddr *)&address, sizeof address), "bind");
    must(listen(server, 1), "listen");
    puts("listening");

    static char text[65536];
    union { struct cmsghdr header; char space[CMSG_SPACE(sizeof(int))]; } control = {0};
    struct iovec data = {text, sizeof text - 1};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    must(recvmsg(must(accept(server, NULL, NULL), "accept"), &message, 0), "recvmsg");
    must(control.header.cmsg_type == SCM_RIGHTS ? 0 : -1, "no descriptor was sent");
    puts(text);

    struct pollfd listener = {.events = POLLIN};
    memcpy(&listener.fd, CMSG_DATA(&control.header), sizeof(int));
    while (poll(&listener, 1, -1) > 0 && listener.revents & POLLIN) {
        struct seccomp_notif call = {0};
        if (ioctl(listener.fd, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
        struct seccomp_notif_resp answer = {.id = call.id, .error = -atoi(args[1])};
        ioctl(listener.fd, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    return 0;
}
