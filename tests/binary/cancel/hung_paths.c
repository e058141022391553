/* A FUSE file system for tests of hangs: hung_paths MOUNT_POINT [UID]. It stays until it is killed.
 * With a uid it is that user's own mount, which lets in only processes that are wholly theirs.
 *
 * Any name in it is an empty plain file that takes writes, and appends them to `written` in the current directory. While a
 * file named after a kind of request exists there (hang-lookup, hang-write, hang-flush), it makes `hung` and leaves such a
 * request unanswered. KILL cannot end a process that waits for that answer. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static int device;
static char request[1 << 18];

static void answer(int error, const void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, ((struct fuse_in_header *)request)->unique};
    if (writev(device, (struct iovec[]){{&header, sizeof header}, {(void *)body, size}}, 2) < 0) perror("answer");
}

static void hang_while(const char *file) {
    for (; access(file, F_OK) == 0; usleep(10000)) close(creat("hung", 0666));
}

static struct fuse_attr attributes(uint64_t node) {
    return (struct fuse_attr){.ino = node, .mode = (node == FUSE_ROOT_ID ? S_IFDIR : S_IFREG) | 0777, .nlink = 1};
}

int main(int argc, char **argv) {
    char options[100];
    device = open("/dev/fuse", O_RDWR);
    const char *owner = argc > 2 ? argv[2] : "0", *others = argc > 2 ? "" : ",allow_other";
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=%s,group_id=%s%s", device, owner, owner, others);
    if (argc < 2 || mount("hung", argv[1], "fuse", 0, options) != 0) return perror("mount"), 1;
    int written = open("written", O_WRONLY | O_CREAT | O_APPEND, 0666);
    alarm(300);
    while (read(device, request, sizeof request) > 0 || errno == ENOENT) {
        struct fuse_in_header *in = (void *)request;
        struct fuse_write_in *piece = (void *)(in + 1);
        switch (in->opcode) {
        case FUSE_INIT:
            answer(0, &(struct fuse_init_out){7, 31, .max_write = 1 << 17, .flags = FUSE_BIG_WRITES}, sizeof(struct fuse_init_out));
            break;
        case FUSE_LOOKUP:
            hang_while("hang-lookup");
            answer(0, &(struct fuse_entry_out){.nodeid = 2, .attr = attributes(2)}, sizeof(struct fuse_entry_out));
            break;
        case FUSE_GETATTR:
            answer(0, &(struct fuse_attr_out){.attr = attributes(in->nodeid)}, sizeof(struct fuse_attr_out));
            break;
        case FUSE_OPEN:
            answer(0, &(struct fuse_open_out){.open_flags = FOPEN_DIRECT_IO}, sizeof(struct fuse_open_out));
            break;
        case FUSE_STATFS:
            answer(0, &(struct fuse_statfs_out){0}, sizeof(struct fuse_statfs_out));
            break;
        case FUSE_WRITE:
            hang_while("hang-write");
            answer(0, &(struct fuse_write_out){write(written, piece + 1, piece->size)}, sizeof(struct fuse_write_out));
            break;
        case FUSE_FLUSH:
            hang_while("hang-flush");
            answer(access("fail-flush", F_OK) == 0 ? EIO : 0, NULL, 0);
            break;
        case FUSE_FORGET:
        case FUSE_BATCH_FORGET:
        case FUSE_INTERRUPT:
            break;
        default:
            answer(ENOSYS, NULL, 0);
        }
    }
    return 0;
}
