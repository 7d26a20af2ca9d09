/* Calls any export's shared library: call NAME MARGIN SIZES INPUT_COUNT BYTES_OF_EACH_ARGUMENT...

   SIZES is a list with spaces between, which is empty for an export with fixed shapes.
   Inputs come from stdin and outputs go to stdout. Each argument is MARGIN bytes from unmapped
   memory, first at its end and then at its start. On an error it prints the message and exits with
   1, or with 2 for a bad index. */
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST = 16, GUARD = 1 << 16, POISON = 0xDB, BAD_INDEX = 100 };
typedef unsigned char *bytes;
/* Both architectures let a caller pass more pointers than a function takes. */
typedef int Run(void *, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes,
                bytes, bytes, bytes, bytes, bytes, bytes);
typedef struct { int64_t size, bytes, rank, extents[32]; } Shape;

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
    int margin = atoi(argv[2]), inputs = atoi(argv[4]), count = argc - 5, size_count = 0;
    int64_t given[MOST];
    for (char *at = argv[3]; *at;) given[size_count++] = strtoll(at, &at, 10);
    size_t sizes[MOST];
    bytes values[MOST], rooms[MOST], p[MOST + 1] = {(bytes)given}, *x = p + (size_count > 0);
    void *model;
    name = argv[1];
    assert(count <= MOST && (library = dlopen(named("./lib%s.so"), RTLD_NOW)));
    int (*open)(void **, const char *, int) = function("%s_open");
    check(open(&model, named("%s.weights"), 0));
    for (int n = 0; n < count; n++) {
        values[n] = malloc(1 + (sizes[n] = atol(argv[5 + n])));
        assert(n >= inputs || fread(values[n], 1, sizes[n], stdin) == sizes[n]);
    }
    if (size_count) {
        Shape shapes[MOST];
        int (*ask)(void *, int64_t *, Shape *, Shape *) = function("%s_shapes");
        check(ask(model, given, shapes, shapes + inputs));
        for (int n = 0; n < count; n++) assert((size_t)shapes[n].bytes == sizes[n]);
    }
    for (int at_end = 1; at_end >= 0; at_end--) {
        for (int n = 0; n < count; n++) {
            rooms[n] = guarded(room_for(sizes[n]));
            x[n] = rooms[n] + (at_end ? room_for(sizes[n]) - sizes[n] - margin : (size_t)margin);
            if (n < inputs) memcpy(x[n], values[n], sizes[n]);
        }
        check(((Run *)function("%s_run"))(model, p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8],
                                          p[9], p[10], p[11], p[12], p[13], p[14], p[15], p[16]));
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
