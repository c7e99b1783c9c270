// floor ROOT PROGRAM: the least that any runtime has to do. It makes the namespaces, mounts three
// filesystems, pivots and executes. It has no cgroup, filter, state or configuration.
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRY(call) ((call) < 0 ? err(125, "%s", #call) : (void)0)

int main(int argc, char **argv) {
    if (argc < 3) errx(125, "usage: floor ROOT PROGRAM");
    long flags = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS;
    long child = syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0);
    TRY(child);
    if (child > 0) {
        int status;
        TRY(waitpid(child, &status, 0));
        return status != 0;
    }
    TRY(mount("", "/", "", MS_REC | MS_SLAVE, ""));
    TRY(mount(argv[1], argv[1], "", MS_BIND | MS_REC, ""));
    TRY(chdir(argv[1]));
    TRY(mount("proc", "proc", "proc", 0, ""));
    TRY(mount("tmpfs", "dev", "tmpfs", 0, ""));
    TRY(mount("sysfs", "sys", "sysfs", MS_RDONLY, ""));
    TRY(syscall(SYS_pivot_root, ".", "."));
    TRY(umount2(".", MNT_DETACH));
    TRY(execv(argv[2], argv + 2));
}
