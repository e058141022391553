/* An HTTP/1.1 server for replicas: `server NAME`, on $HEADLET_PORT. It ends by itself after LIFETIME seconds.
   Like most servers, it drops whatever it is doing when it gets TERM. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LIFETIME = 240 };
static const char *name, *replica;

static void await_file(const char *file) {
    while (access(file, F_OK)) usleep(2000);
}

static void reply(int fd, int status, const char *body) {
    dprintf(fd, "HTTP/1.1 %d X\r\nConnection: x-private\r\nX-Private: 1\r\nContent-Length: %zu\r\n\r\n%s", status, strlen(body), body);
}

static void redirect(int fd, int status, const char *location) {
    dprintf(fd, "HTTP/1.1 %d X\r\nLocation: %s\r\nSet-Cookie: seen=1; Path=/\r\nContent-Length: 0\r\n\r\n", status, location);
}

/* Passes each piece of a chunked body back as soon as it has come. */
static void echo_chunks(FILE *in, int fd) {
    char line[64], piece[65536];
    dprintf(fd, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    for (size_t left; fgets(line, sizeof line, in) && (left = strtoul(line, 0, 16)) && dprintf(fd, "%zx\r\n", left) > 0;) {
        for (size_t got; left && (got = fread(piece, 1, left < sizeof piece ? left : sizeof piece, in)); left -= got)
            if (write(fd, piece, got) < 0) return;
        if (fgets(line, sizeof line, in)) dprintf(fd, "\r\n");
    }
    if (fgets(line, sizeof line, in)) dprintf(fd, "0\r\n\r\n");
}

/* Says whether the connection can take another request. */
static int answer(FILE *in, int fd) {
    char head[16384] = "", line[4096], path[1024] = "", text[20000];
    while (fgets(line, sizeof line, in) && strcmp(line, "\r\n")) strncat(head, line, sizeof head - strlen(head) - 1);
    if (sscanf(head, "%*s %1023s", path) != 1) return 0;
    if (!strcmp(path, "/echo")) return echo_chunks(in, fd), 1;
    char *length = strcasestr(head, "content-length:"), body[2048] = "";
    if (length && atoi(length + 15) < (int)sizeof body && !fread(body, 1, atoi(length + 15), in)) *body = 0;

    if (!strcmp(path, "/health")) {
        snprintf(text, sizeof text, "sick-%s", replica);
        return reply(fd, strcmp(name, "broken") && access(text, F_OK) ? 200 : 500, ""), 1;
    }
    if (!strcmp(path, "/secret")) return reply(fd, strstr(head, "Bearer s3cret") && !strcmp(body, "{\"n\":1}") ? 200 : 401, ""), 1;
    /* /to/307/secret redirects to /secret with that status, and /away/PORT to another server. */
    if (!strncmp(path, "/to/", 4)) return redirect(fd, atoi(path + 4), path + 7), 1;
    if (!strncmp(path, "/away/", 6)) return snprintf(text, sizeof text, "http://127.0.0.1:%s/", path + 6), redirect(fd, 302, text), 1;
    if (!strcmp(path, "/loop")) return redirect(fd, 302, "loop"), 1;
    if (!strcmp(path, "/plain-get"))
        return reply(fd, !strncmp(head, "GET", 3) && !strcasestr(head, "content-") && strstr(head, "seen=1") ? 200 : 400, ""), 1;
    if (!strcmp(path, "/head")) return reply(fd, 200, head), 1;
    if (!strcmp(path, "/coded")) return dprintf(fd, "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n3\r\nzip\r\n0\r\n\r\n"), 1;
    if (!strcmp(path, "/cookies")) {
        dprintf(fd, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n");
        for (int number = 0; number < 250; number++) dprintf(fd, "Set-Cookie: c%d=1\r\n", number);
        return dprintf(fd, "\r\n"), 1;
    }
    if (!strcmp(path, "/hints")) dprintf(fd, "HTTP/1.1 103 X\r\nLink: </style.css>\r\nKeep-Alive: 5\r\n\r\n"), await_file("hinted");
    if (!strcmp(path, "/upgrade")) {
        dprintf(fd, "HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
        while (fgets(line, sizeof line, in)) dprintf(fd, "%s %s", name, line);
        return 0;
    }
    if (!strncmp(path, "/hold/", 6)) {
        snprintf(text, sizeof text, "%s.held", path + 6);
        FILE *held = fopen(text, "a");
        fprintf(held, "%s\n", replica), fclose(held);
        await_file(path + 6);
    }
    if (!strcmp(path, "/work")) usleep(3000);
    snprintf(text, sizeof text, "%s %s", name, replica);
    return reply(fd, 200, text), 1;
}

static void *converse(void *argument) {
    int fd = (long)argument, on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    FILE *in = fdopen(fd, "r");
    while (answer(in, fd)) {}
    fclose(in);
    return 0;
}

int main(int count, char **arguments) {
    name = count > 1 ? arguments[1] : "", replica = getenv("HEADLET_REPLICA_ID");
    alarm(LIFETIME), signal(SIGPIPE, SIG_IGN);
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    struct sockaddr_in address = {AF_INET, htons(atoi(getenv("HEADLET_PORT"))), {htonl(INADDR_LOOPBACK)}};
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 1024)) return perror("listen"), 1;
    printf("%s is up\n", name), fflush(stdout);
    for (pthread_t thread;;) {
        long fd = accept(listener, 0, 0);
        if (fd >= 0 && !pthread_create(&thread, 0, converse, (void *)fd)) pthread_detach(thread);
    }
}
