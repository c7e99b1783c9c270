/* What a process can see of itself, as KEY=VALUE lines that two runtimes should agree on. */
#include "probe.h"
#include <linux/capability.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>

static void print_file(const char *key, const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) return;
    printf("%s=", key);
    char word[256];
    for (int i = 0; fscanf(file, "%255s", word) == 1; i++) printf(i ? " %s" : "%s", word);
    putchar('\n');
    fclose(file);
}

static void ids(void) {
    uid_t u[3];
    gid_t g[3], groups[256];
    getresuid(u, u + 1, u + 2);
    getresgid(g, g + 1, g + 2);
    printf("uid=%u\ngid=%u\nresuid=%u %u %u\nresgid=%u %u %u\ngroups=", u[1], g[1], u[0], u[1], u[2], g[0], g[1], g[2]);
    for (int i = 0, count = getgroups(COUNT(groups), groups); i < count; i++) printf(i ? " %u" : "%u", groups[i]);
    putchar('\n');
    print_file("uid_map", "/proc/self/uid_map");
    print_file("gid_map", "/proc/self/gid_map");
}

static void capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct data[2];
    unsigned long long bounding = 0, ambient = 0;
    must(syscall(SYS_capget, &header, data), "capget");
    for (int bit = 0; bit < 64; bit++) {
        bounding |= (unsigned long long)(prctl(PR_CAPBSET_READ, bit, 0, 0, 0) == 1) << bit;
        ambient |= (unsigned long long)(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET, bit, 0, 0) == 1) << bit;
    }
#define SET(name) ((unsigned long long)data[1].name << 32 | data[0].name)
    printf("cap.effective=%llx\ncap.permitted=%llx\ncap.inheritable=%llx\ncap.bounding=%llx\ncap.ambient=%llx\n",
           SET(effective), SET(permitted), SET(inheritable), bounding, ambient);
    printf("no_new_privs=%d\nseccomp=%d\nsecurebits=%d\n", prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0),
           prctl(PR_GET_SECCOMP), prctl(PR_GET_SECUREBITS));
}

static void process(void) {
    struct utsname names;
    char cwd[4096];
    uname(&names);
    printf("kernel=%s\nmachine=%s\nhostname=%s\ndomainname=%s\n", names.release, names.machine, names.nodename, names.domainname);
    printf("pid=%d\nsession_leader=%d\ncwd=%s\n", getpid(), getsid(0) == getpid(), getcwd(cwd, sizeof cwd) ? cwd : outcome(-1));
    printf("umask=%04o\npersonality=%x\n", umask(0), personality(0xffffffff));
    print_file("oom_score_adj", "/proc/self/oom_score_adj");
    print_file("time_offsets", "/proc/self/timens_offsets");
}

static void scheduling(void) {
    cpu_set_t cpus;
    int mode = -1;
    unsigned long nodes[16] = {0};
    printf("scheduler=%x\nnice=%d\n", sched_getscheduler(0), getpriority(PRIO_PROCESS, 0));
    printf("io_priority=%lx\ncpus=", syscall(SYS_ioprio_get, 1, 0));
    must(sched_getaffinity(0, sizeof cpus, &cpus), "sched_getaffinity");
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus)) printf(seen++ ? " %d" : "%d", cpu);
    syscall(SYS_get_mempolicy, &mode, nodes, sizeof nodes * 8, 0, 0);
    printf("\nmemory_policy=%x %lx\n", mode, nodes[0]);
}

static void limits(void) {
#define LIMIT(name) {#name, RLIMIT_##name}
    static const struct { const char *name; int number; } all[] = {
        LIMIT(AS), LIMIT(CORE), LIMIT(CPU), LIMIT(DATA), LIMIT(FSIZE), LIMIT(LOCKS), LIMIT(MEMLOCK), LIMIT(MSGQUEUE),
        LIMIT(NICE), LIMIT(NOFILE), LIMIT(NPROC), LIMIT(RSS), LIMIT(RTPRIO), LIMIT(RTTIME), LIMIT(SIGPENDING), LIMIT(STACK),
    };
    struct rlimit limit;
    for (size_t i = 0; i < COUNT(all); i++)
        if (getrlimit(all[i].number, &limit) == 0)
            printf("rlimit.%s=%ld %ld\n", all[i].name, (long)limit.rlim_cur, (long)limit.rlim_max);
}

static void environment(void) {
    for (char **entry = environ; *entry; entry++) printf("env.%s\n", *entry);
}

static void signals(void) {
    unsigned long long blocked = 0, ignored = 0;
    int on_parent_death = 0;
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &blocked, 8);
    for (int number = 1; number <= 64; number++) {
        void *action[4] = {0}; /* the kernel's struct sigaction, since libc hides two signals */
        syscall(SYS_rt_sigaction, number, NULL, action, 8);
        ignored |= (unsigned long long)(action[0] == SIG_IGN) << (number - 1);
    }
    prctl(PR_GET_PDEATHSIG, &on_parent_death);
    printf("signals.blocked=%llx\nsignals.ignored=%llx\nsignals.parent_death=%d\n", blocked, ignored, on_parent_death);
}

static char kind(mode_t mode) { return "?pc?d?b?f?l?s???"[mode >> 12 & 15]; }

static void descriptors(void) {
    struct stat about;
    for (int fd = 0; fd < 1024; fd++)
        if (fstat(fd, &about) == 0) printf("fd.%d=%c\n", fd, isatty(fd) ? 't' : kind(about.st_mode));
}

static void devices(void) {
    DIR *folder = opendir("/dev");
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        struct stat about;
        char target[256] = "";
        if (entry->d_name[0] == '.' || fstatat(dirfd(folder), entry->d_name, &about, AT_SYMLINK_NOFOLLOW)) continue;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0)
            printf("dev.%s=-> %s\n", entry->d_name, target);
        else
            printf("dev.%s=%c %u:%u %o %u:%u\n", entry->d_name, kind(about.st_mode), major(about.st_rdev),
                   minor(about.st_rdev), about.st_mode & 07777, about.st_uid, about.st_gid);
    }
    if (folder) closedir(folder);
}

/* mount.TARGET=TYPE FLAGS PROPAGATION DATA, in order, so that the last of a target is on top. */
static void mounts(void) {
    FILE *table = fopen("/proc/self/mountinfo", "r");
    static char line[16384], target[4096], flags[256], type[64], data[8192];
    while (table && fgets(line, sizeof line, table)) {
        sscanf(line, "%*s %*s %*s %*s %4095s %255s", target, flags);
        sscanf(strstr(line, " - "), " - %63s %*s %8191s", type, data);
        const char *propagation = strstr(line, " shared:") ? (strstr(line, " master:") ? "shared,slave" : "shared")
                                  : strstr(line, " master:")   ? "slave"
                                  : strstr(line, " unbindable") ? "unbindable"
                                                                : "private";
        printf("mount.%s=%s %s %s %s\n", target, type, flags, propagation, data);
    }
    if (table) fclose(table);
}

int report(char **args) {
#define SECTION(name) {#name, name}
    static const struct { const char *name; void (*print)(void); } sections[] = {
        SECTION(descriptors), SECTION(ids),         SECTION(capabilities), SECTION(process), SECTION(scheduling),
        SECTION(limits),      SECTION(environment), SECTION(signals),      SECTION(devices), SECTION(mounts),
    };
    for (size_t i = 0; i < COUNT(sections); i++) {
        int wanted = !*args;
        for (char **name = args; *name; name++) wanted |= !strcmp(*name, sections[i].name);
        if (wanted) sections[i].print();
    }
    return 0;
}
