/* Calls any export's shared library: call NAME MARGIN INPUT_COUNT BYTES_OF_EACH_ARGUMENT...

   Inputs come from stdin and outputs go to stdout. Each argument is MARGIN bytes from unmapped
   memory, first at its end and then at its start. On an error it prints the message and exits with
   1, or with 2 for a bad index. */
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST = 16, GUARD = 1 << 16, POISON = 0xDB, BAD_INDEX = 100 };
typedef unsigned char *bytes;
/* Both architectures let a caller pass more pointers than a function takes. */
typedef int Run(void *, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes,
                bytes, bytes, bytes, bytes, bytes);

static void *library;
static const char *name;

static char *named(const char *format) {
    static char text[200];
    snprintf(text, sizeof text, format, name);
    return text;
}

static void *function(const char *format) {
    void *address = dlsym(library, named(format));
    assert(address);
    return address;
}

static void check(int status) {
    if (status) {
        fputs(((const char *(*)(int))function("%s_message"))(status), stdout);
        exit(status < BAD_INDEX ? 1 : 2);
    }
}

static size_t room_for(size_t size) { return (size / GUARD + 2) * GUARD; }

static bytes guarded(size_t room) {
    bytes whole = mmap(NULL, room + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(whole != MAP_FAILED && !mprotect(whole + GUARD, room, PROT_READ | PROT_WRITE));
    return memset(whole + GUARD, POISON, room);
}

int main(int argc, char **argv) {
    int margin = atoi(argv[2]), inputs = atoi(argv[3]), count = argc - 4;
    size_t sizes[MOST];
    bytes values[MOST], rooms[MOST], x[MOST] = {0};
    void *model;
    name = argv[1];
    assert(count <= MOST && (library = dlopen(named("./lib%s.so"), RTLD_NOW)));
    int (*open)(void **, const char *, int) = function("%s_open");
    check(open(&model, named("%s.weights"), 0));
    for (int n = 0; n < count; n++) {
        values[n] = malloc(1 + (sizes[n] = atol(argv[4 + n])));
        assert(n >= inputs || fread(values[n], 1, sizes[n], stdin) == sizes[n]);
    }
    for (int at_end = 1; at_end >= 0; at_end--) {
        for (int n = 0; n < count; n++) {
            rooms[n] = guarded(room_for(sizes[n]));
            x[n] = rooms[n] + (at_end ? room_for(sizes[n]) - sizes[n] - margin : (size_t)margin);
            if (n < inputs) memcpy(x[n], values[n], sizes[n]);
        }
        check(((Run *)function("%s_run"))(model, x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7],
                                          x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15]));
        for (int n = 0; n < count; n++) {
            if (n >= inputs && at_end) memcpy(values[n], x[n], sizes[n]);
            assert(!memcmp(values[n], x[n], sizes[n]) && "an input was written, or calls differ");
            memset(x[n], POISON, sizes[n]);
            for (size_t at = 0; at < room_for(sizes[n]); at++) assert(rooms[n][at] == POISON);
        }
    }
    for (int n = inputs; n < count; n++) fwrite(values[n], 1, sizes[n], stdout);
    ((void (*)(void *))function("%s_close"))(model);
    assert(!dlclose(library));
    return 0;
}
