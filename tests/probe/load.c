/* Load that runs into limits. All of it is bounded by its argument. */
#include "probe.h"
#include <pthread.h>
#include <sys/mman.h>

int fork_bomb(char **args) {
    int limit = atoi(args[0]), forked = 0, gate[2];
    const char *error = "none";
    must(pipe(gate), "pipe");
    for (; forked < limit; forked++) {
        pid_t child = fork();
        if (child < 0) {
            error = outcome(child);
            break;
        }
        if (child == 0) {
            char byte;
            close(gate[1]);
            _exit(read(gate[0], &byte, 1) != 0);
        }
    }
    close(gate[1]);
    while (wait(NULL) > 0) {}
    printf("forked=%d\nerror=%s\n", forked, error);
    return 0;
}

int memory_hog(char **args) {
    const size_t mib = 1 << 20;
    for (int held = 0; held < atoi(args[0]); held++) {
        char *block = mmap(NULL, mib, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        must(block == MAP_FAILED ? -1 : 0, "mmap");
        for (size_t at = 0; at < mib; at += 4096) block[at] = 1;
    }
    printf("held=%s\n", args[0]);
    return 0;
}

static void *meet(void *barrier) {
    pthread_barrier_wait(barrier);
    return NULL;
}

int threads(char **args) {
    static pthread_barrier_t barrier;
    int count = atoi(args[0]);
    pthread_barrier_init(&barrier, NULL, count + 1);
    for (int i = 0; i < count; i++) {
        pthread_t thread;
        errno = pthread_create(&thread, NULL, meet, &barrier);
        must(errno ? -1 : 0, "pthread_create");
    }
    meet(&barrier);
    printf("threads=%d\n", count);
    return 0;
}
