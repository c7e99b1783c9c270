/* The prober: one static program that tests put in containers. It reports and never judges. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* "ok" if a call's result isn't negative, otherwise errno's name. */
const char *outcome(long result);
/* The result, unless it is negative: then the prober itself has failed, and exits with 99. */
long must(long result, const char *what);

/* Each command gets its arguments as a null-terminated list, and returns the exit status. */
typedef int command(char **args);
command try_actions, use_up, raw_syscall, fork_bomb, memory_hog, threads, report, notify, shim, without, agent, fault;
