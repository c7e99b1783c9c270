// What the benchmark runs inside containers. Each mode prints one number.
//
//   work syscalls   nanoseconds for one system call, of a mix that a filter allows
//   work cpu        milliseconds for a fixed amount of arithmetic
//   work files      milliseconds to write, examine, read and remove 2,000 files in /data
//   work walk       milliseconds to examine every file in /usr and /jobs
//   work time CMD   milliseconds for CMD, whose output is thrown away
//   work peak CMD   the largest resident set of CMD and its children, in KiB
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define TRY(call) ((call) < 0 ? err(1, "%s", #call) : (void)0)

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// The kernel caches the answer for getppid. For personality the filter has to read the argument.
static double syscalls(void) {
    enum { ROUNDS = 200000 };
    double start = milliseconds();
    for (int round = 0; round < ROUNDS; round++) {
        TRY(syscall(SYS_getppid));
        TRY(syscall(SYS_personality, 0xffffffffUL));
    }
    return (milliseconds() - start) * 1e6 / (2 * ROUNDS);
}

static double cpu(void) {
    volatile unsigned long state = 1;
    double start = milliseconds();
    for (long step = 0; step < 200000000; step++) state = state * 6364136223846793005UL + 1;
    return milliseconds() - start;
}

static double files(void) {
    enum { FILES = 2000 };
    static char block[4096];
    char name[32];
    struct stat facts;
    double start = milliseconds();
    for (int pass = 0; pass < 3; pass++) {
        for (int file = 0; file < FILES; file++) {
            snprintf(name, sizeof name, "/data/%d", file);
            if (pass == 2) {
                TRY(unlink(name));
                continue;
            }
            int fd = open(name, pass == 0 ? O_WRONLY | O_CREAT : O_RDONLY, 0644);
            TRY(fd);
            TRY(pass == 0 ? write(fd, block, sizeof block) : read(fd, block, sizeof block));
            TRY(close(fd));
            TRY(stat(name, &facts));
        }
    }
    return milliseconds() - start;
}

static int visit(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    return 0;
}

static double walk(void) {
    double start = milliseconds();
    TRY(nftw("/usr", visit, 64, FTW_PHYS));
    TRY(nftw("/jobs", visit, 64, FTW_PHYS));
    return milliseconds() - start;
}

static struct rusage run(char **command) {
    struct rusage usage;
    int status;
    pid_t child = fork();
    TRY(child);
    if (child == 0) {
        TRY(dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), 1));
        TRY(execv(command[0], command));
    }
    TRY(wait4(child, &status, 0, &usage));
    if (status != 0) errx(1, "%s failed", command[0]);
    return usage;
}

static double timed(char **command) {
    double start = milliseconds();
    run(command);
    return milliseconds() - start;
}

// The figure includes the process before it executes, so that has to be one as small as this.
static double peak(char **command) {
    return run(command).ru_maxrss;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    if (!strcmp(mode, "syscalls")) printf("%f\n", syscalls());
    else if (!strcmp(mode, "cpu")) printf("%f\n", cpu());
    else if (!strcmp(mode, "files")) printf("%f\n", files());
    else if (!strcmp(mode, "walk")) printf("%f\n", walk());
    else if (!strcmp(mode, "time") && argc > 2) printf("%f\n", timed(argv + 2));
    else if (!strcmp(mode, "peak") && argc > 2) printf("%f\n", peak(argv + 2));
    else errx(2, "unknown mode");
}
