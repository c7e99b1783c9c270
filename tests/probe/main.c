#include "probe.h"

static const struct {
    const char *name;
    command *run;
    int required;
    const char *usage;
} commands[] = {
    {"try", try_actions, 1, "ACTION[:ARG]...  print ACTION[:ARG]=ok or =ERRNO for each"},
    {"syscall", raw_syscall, 1, "NUMBER [ARG...]  print ok or the errno"},
    {"fork", fork_bomb, 1, "MAX  hold up to MAX children, and print forked=N and error=ERRNO"},
    {"hog", memory_hog, 1, "MIB  touch that much memory, and print held=MIB"},
    {"threads", threads, 1, "N  run N threads at once, and print threads=N"},
    {"use-up", use_up, 0, " hold all of this user's inotify instances, pending signals and pipe pages"},
    {"report", report, 0, "[SECTION...]  print KEY=VALUE lines about this process"},
    {"notify", notify, 1, "TEXT  send that to $NOTIFY_SOCKET"},
    {"shim", shim, 2, "FOLDER CMD...  (host) run CMD, and record how its orphans end"},
    {"without", without, 2, "NUMBER[,NUMBER...] CMD...  (host) run CMD with those calls giving ENOSYS"},
    {"fault", fault, 4, "LOG STEP ERRNO CMD...  (host) run CMD, and fail that step, or for ERRNO 0 kill there"},
    {"agent", agent, 2, "SOCKET ERRNO  (host) answer one container's seccomp notifications"},
};

const char *outcome(long result) { return result < 0 ? strerrorname_np(errno) : "ok"; }

long must(long result, const char *what) {
    if (result >= 0) return result;
    fprintf(stderr, "probe: %s: %s\n", what, strerror(errno));
    exit(99);
}

int main(int count, char **args) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; i < COUNT(commands); i++)
        if (count >= 2 + commands[i].required && !strcmp(args[1], commands[i].name))
            return commands[i].run(args + 2);
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(stderr, "probe %s %s\n", commands[i].name, commands[i].usage);
    return 99;
}
