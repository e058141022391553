/* Processes for the tests to start. Each mode that stays ends by itself within LIFETIME seconds. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <grp.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LIFETIME = 120, GENERATIONS = 100000 };

static void check(int holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(99);
    }
}

static void write_pid(const char *path) {
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    check(file >= 0 && dprintf(file, "%d\n", getpid()) > 0, path);
    close(file);
}

/* The file appears whole, since whoever awaits it may end this process at once. */
static void announce(const char *name) {
    char path[4096], draft[4096];
    snprintf(path, sizeof path, "%s.pid", name);
    snprintf(draft, sizeof draft, "%s.%d.draft", name, getpid());
    write_pid(draft);
    check(rename(draft, path) == 0, path);
}

/* Each generation starts a session, forks and exits. No scan of /proc can prove such a chain gone,
 * so all generations share one lock on NAME.lock. Deleting that file ends the chain. */
static void chain(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s.lock", name);
    int lock = open(path, O_WRONLY | O_CREAT, 0644);
    check(lock >= 0 && flock(lock, LOCK_EX) == 0, path);
    time_t end = time(NULL) + LIFETIME;
    for (int generation = 0; generation < GENERATIONS && time(NULL) < end && access(path, F_OK) == 0; generation++) {
        if (fork() != 0) _exit(0);
        setsid();
        if (generation == 20) announce(name);
        usleep(500);
    }
}

/* Like a trainer, it needs one more batch from its loader before it can save. The loader, a child in
 * its group, dies of any signal. It prints the signal, and appends a line to NAME.saved. While NAME.slow exists
 * it does not get that far, and shows so with NAME.saving. A second signal makes it give up. */
static void train(const char *name) {
    int ends[2], signal_number;
    char batch = 'x', path[4096];
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "socketpair");
    if (fork() == 0) {
        close(ends[0]);
        _exit(read(ends[1], &batch, 1) != 1 || write(ends[1], &batch, 1) != 1);
    }
    close(ends[1]);
    /* As /proc shows it, this is a program that handles them. */
    signal(SIGTERM, exit), signal(SIGUSR1, exit);
    sigset_t handled;
    sigemptyset(&handled), sigaddset(&handled, SIGTERM), sigaddset(&handled, SIGUSR1);
    sigprocmask(SIG_BLOCK, &handled, NULL);
    announce(name);
    alarm(LIFETIME);
    sigwait(&handled, &signal_number);
    snprintf(path, sizeof path, "%s.saving", name);
    close(open(path, O_WRONLY | O_CREAT, 0644));
    snprintf(path, sizeof path, "%s.slow", name);
    while (access(path, F_OK) == 0) usleep(10000);
    check(sigtimedwait(&handled, NULL, &(struct timespec){0}) < 0, "a second signal");
    check(write(ends[0], &batch, 1) == 1 && read(ends[0], &batch, 1) == 1, "the loader");
    wait(NULL);
    dprintf(1, "saving on %d\n", signal_number);
    snprintf(path, sizeof path, "%s.saved", name);
    dprintf(open(path, O_WRONLY | O_CREAT | O_APPEND, 0644), "saved\n");
}

static pid_t children[2];

static void pass_on(int signal_number) {
    for (int at = 0; at < 2; at++)
        if (children[at]) kill(-children[at], signal_number);
}

static void pass_on_and_exit(int signal_number) {
    _exit(kill(children[0], signal_number));
}

static void note(int signal_number) {}

/* Runs a program as launchers do, and then makes the file `went-on`. Each copy leads a group, and has its number in RANK.
 *   wait      only waits, as `accelerate launch` does
 *   collect   prints the program's output once it has ended, as `conda run` does
 *   forward   passes signals on, as `uv run` does
 *   ranks     passes them on to two copies, and sends TERM to both if one fails, as torchrun does
 *   leave     passes a signal on, and exits at once
 *   note      handles signals, and does nothing about them */
static int launch(const char *how, char **argv) {
    int ends[2], status = 0, copies = !strcmp(how, "ranks") ? 2 : 1, collects = !strcmp(how, "collect");
    check(!collects || pipe2(ends, O_CLOEXEC) == 0, "pipe");
    check(copies == 1 || socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) >= 0, "socket");
    if (!collects && strcmp(how, "wait")) {
        void (*handler)(int) = !strcmp(how, "leave") ? pass_on_and_exit : !strcmp(how, "note") ? note : pass_on;
        signal(SIGTERM, handler), signal(SIGUSR1, handler);
    }
    announce(how);
    for (int rank = 0; rank < copies; rank++) {
        if ((children[rank] = fork()) != 0) continue;
        setsid();
        if (copies > 1) setenv("RANK", rank ? "1" : "0", 1);
        if (collects) dup2(ends[1], 1);
        check(execvp(argv[0], argv) == 0, argv[0]);
    }
    static char output[4096];
    size_t size = 0;
    if (collects) close(ends[1]);
    for (ssize_t got; collects && (got = read(ends[0], output + size, sizeof output - size)) > 0;) size += got;
    for (pid_t ended; (ended = waitpid(-1, &status, copies > 1 ? WNOHANG : 0)) >= 0;) {
        /* torchrun polls, and takes up to 100 ms to notice. */
        if (copies > 1) usleep(ended && status ? 500000 : 10000);
        if (copies > 1 && ended && status) pass_on(SIGTERM);
    }
    close(open("went-on", O_WRONLY | O_CREAT, 0644));
    return write(1, output, size) < 0 || status != 0;
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    const char *mode = argv[1], *argument = argc > 2 ? argv[2] : "";
    if (!strcmp(mode, "linger")) { /* NAME: writes NAME.pid, and stays */
        announce(argument);
        sleep(LIFETIME);
    } else if (!strcmp(mode, "await")) { /* FILE: stays until it exists */
        for (time_t end = time(NULL) + LIFETIME; access(argument, F_OK) != 0; usleep(10000))
            if (time(NULL) > end) return 98;
    } else if (!strcmp(mode, "train")) { /* NAME */
        train(argument);
    } else if (!strcmp(mode, "rank")) { /* trains under its RANK as its name, and then exits with 75 */
        train(getenv("RANK"));
        return 75;
    } else if (!strcmp(mode, "launch") && argc > 3) { /* HOW PROGRAM... */
        return launch(argument, argv + 3);
    } else if (!strcmp(mode, "drive")) { /* HOW: the same with a trainer, which its arguments do not name */
        return launch(argument, (char *[]){"fixture", "train", "t", NULL});
    } else if (!strcmp(mode, "chain")) { /* NAME */
        chain(argument);
    } else if (!strcmp(mode, "touch-memory")) { /* MEBIBYTES [NAME]: with a name, it then lingers */
        size_t size = (size_t)atoi(argument) << 20;
        volatile char *memory = malloc(size);
        check(memory != NULL, "malloc");
        for (size_t at = 0; at < size; at += 4096) memory[at] = 1;
        if (argc > 3) announce(argv[3]), sleep(LIFETIME);
    } else if (!strcmp(mode, "burn")) { /* MILLISECONDS of CPU time */
        while (clock() < atoi(argument) * (CLOCKS_PER_SEC / 1000)) {}
    } else if (!strcmp(mode, "linger-as-owner")) { /* from a set-uid copy: prints its pid, and stays */
        check(setresuid(geteuid(), geteuid(), geteuid()) == 0, "setresuid");
        dprintf(1, "%d\n", getpid());
        sleep(LIFETIME);
    } else if (!strcmp(mode, "listen-to")) { /* SOCKET: prints the size of what it is greeted with */
        struct sockaddr_un address = {AF_UNIX};
        int fd = socket(AF_UNIX, SOCK_STREAM, 0);
        strncpy(address.sun_path, argument, sizeof address.sun_path - 1);
        check(connect(fd, (void *)&address, sizeof address) == 0, "connect");
        printf("%zd\n", read(fd, &address, sizeof address));
    } else if (!strcmp(mode, "occupy") && argc > 3) { /* PORT PROGRAM... */
        struct sockaddr_in address = {AF_INET, htons(atoi(argument))};
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        check(bind(fd, (void *)&address, sizeof address) == 0 && listen(fd, 1) == 0, "listen");
        check(execvp(argv[3], argv + 3) == 0, argv[3]);
    } else if (!strcmp(mode, "join") && argc > 3) { /* CGROUP_PROCS PROGRAM... */
        write_pid(argument);
        check(execvp(argv[3], argv + 3) == 0, argv[3]);
    } else if (!strcmp(mode, "become") && argc > 3) { /* ID PROGRAM... */
        check(setgroups(0, NULL) == 0 && setgid(atoi(argument)) == 0 && setuid(atoi(argument)) == 0, "setuid");
        check(execvp(argv[3], argv + 3) == 0, argv[3]);
    } else {
        return 2;
    }
    return 0;
}
