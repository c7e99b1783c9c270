// Both ends of the benchmark's connections. A client prints one number.
//
//   traffic serve                       for each connection in turn, send as many MiB as its one line says
//   traffic bulk HOST [PROXY]           MiB a second, for one download of 1 GiB
//   traffic connect COUNT HOST [PROXY]  microseconds to connect, send a line and see the end
#define _GNU_SOURCE
#include <err.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TRY(call) ((call) < 0 ? err(1, "%s", #call) : (void)0)
#define PORT "9000"
#define PROXY_PORT "8888"

static char block[1 << 20];

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static struct addrinfo *find(const char *host, const char *port) {
    struct addrinfo wanted = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM}, *found;
    if (getaddrinfo(host, port, &wanted, &found)) errx(1, "no address for %s", host);
    return found;
}

static void serve(void) {
    struct addrinfo *at = find("0.0.0.0", PORT);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    TRY(bind(listener, at->ai_addr, at->ai_addrlen));
    TRY(listen(listener, SOMAXCONN));
    for (;;) {
        char line[32] = "";
        int client = accept(listener, NULL, NULL);
        TRY(read(client, line, sizeof line - 1));
        for (int left = atoi(line); left > 0; left--) TRY(write(client, block, sizeof block));
        close(client);
    }
}

static void download(struct addrinfo *to, const char *tunnel, long mebibytes) {
    int server = socket(AF_INET, SOCK_STREAM, 0);
    TRY(connect(server, to->ai_addr, to->ai_addrlen));
    if (tunnel) {
        long heard = 0, count;
        TRY(dprintf(server, "CONNECT %s:" PORT " HTTP/1.1\r\n\r\n", tunnel));
        do {
            if ((count = read(server, block + heard, 1000)) <= 0) errx(1, "the proxy hung up");
        } while (!memmem(block, heard += count, "\r\n\r\n", 4));
        if (memcmp(block + 9, "200", 3)) errx(1, "the proxy refused");
    }
    TRY(dprintf(server, "%ld\n", mebibytes));
    long total = 0, count;
    while ((count = read(server, block, sizeof block)) > 0) total += count;
    if (count < 0 || total != mebibytes << 20) errx(1, "the download was cut short");
    close(server);
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "serve")) serve();
    int is_bulk = argc > 2 && !strcmp(argv[1], "bulk");
    if (argc < 4 - is_bulk) errx(2, "unknown mode");
    char *host = argv[3 - is_bulk], *proxy = argv[4 - is_bulk];
    struct addrinfo *to = proxy ? find(proxy, PROXY_PORT) : find(host, PORT);
    int count = is_bulk ? 1 : atoi(argv[2]);
    double start = seconds();
    for (int done = 0; done < count; done++) download(to, proxy ? host : NULL, is_bulk ? 1024 : 0);
    double taken = seconds() - start;
    printf("%f\n", is_bulk ? 1024 / taken : taken * 1e6 / count);
}
