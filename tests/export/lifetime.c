/* Two exports in one program, through their headers. test_c.py makes them and tells what they do. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lookup.h"
#include "product.h"

enum { SIDE = 512, ROWS = PRODUCT_INPUT0_SIZE / SIDE, WEIGHT_BYTES = 4 * SIDE * SIDE };

static product_model *open_product(int threads) {
    product_model *model;
    assert(product_open(&model, "product.weights", threads) == PRODUCT_OK);
    return model;
}

/* The weights move each column one place to the right. */
static void *multiply(void *model) {
    float *x = malloc(4 * PRODUCT_INPUT0_SIZE), *y = malloc(4 * PRODUCT_OUTPUT0_SIZE);
    for (int n = 0; n < PRODUCT_INPUT0_SIZE; n++) x[n] = n + (uintptr_t)x % 1009;
    assert(product_run(model, x, y) == PRODUCT_OK);
    for (int n = 0; n < ROWS * SIDE; n++) assert(y[n - n % SIDE + (n + 1) % SIDE] == x[n] + 1);
    free(x), free(y);
    return NULL;
}

static void *multiply_often(void *shared) {
    for (int n = 0; n < 10; n++) {
        product_model *model = shared ? shared : open_product(0);
        multiply(model);
        if (!shared) product_close(model);
    }
    return NULL;
}

static void in_four_threads(product_model *shared) {
    pthread_t threads[4];
    for (int n = 0; n < 4; n++) assert(!pthread_create(&threads[n], NULL, multiply_often, shared));
    for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
}

static int count_threads(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

/* Linux lists a thread for a moment after it has been joined. */
static void await_one_thread(void) {
    alarm(60);
    while (count_threads() > 1) sched_yield();
}

static size_t allocated(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

static void statuses(void) {
    lookup_model *model;
    product_model *product = open_product(0), *failed = product;
    int64_t at[3] = {4, -1, 0};
    float found[4];
    bool is_large[3];
    multiply(product);
    assert(lookup_open(&model, "lookup.weights", 1) == LOOKUP_OK);
    assert(lookup_run(model, at, found, is_large) == LOOKUP_OK);
    assert(found[0] == 40 && found[1] == 40 && found[2] == 0 && is_large[0] && !is_large[2]);
    assert(lookup_run(NULL, at, found, is_large) == LOOKUP_BAD_ARGUMENT);
    assert(lookup_run(model, NULL, found, is_large) == LOOKUP_BAD_ARGUMENT);
    assert(lookup_run(model, at, (float *)(at + 1), is_large) == LOOKUP_BAD_ARGUMENT);
    assert(lookup_run(model, at, found, (bool *)found + 11) == LOOKUP_BAD_ARGUMENT);
    assert(lookup_run(model, at, found, (bool *)found + 12) == LOOKUP_OK);
    assert(lookup_run(model, at, (float *)((char *)found + 1), is_large) == LOOKUP_BAD_ARGUMENT);
    at[1] = 5;
    int status = lookup_run(model, at, found, is_large);
    assert(status >= LOOKUP_BAD_INDEX);
    puts(lookup_message(status));
    assert(product_open(&failed, "lookup.weights", 0) == PRODUCT_WRONG_WEIGHTS && !failed);
    assert(product_open(&failed, "absent", 0) == PRODUCT_UNREADABLE_WEIGHTS);
    assert(product_open(&failed, ".", 0) == PRODUCT_UNREADABLE_WEIGHTS);
    assert(product_open(&failed, NULL, 0) == PRODUCT_UNREADABLE_WEIGHTS);
    assert(product_open(&failed, "product.weights", -1) == PRODUCT_BAD_ARGUMENT);
    assert(product_open(NULL, "product.weights", 0) == PRODUCT_BAD_ARGUMENT);
    for (status = -2; status < 200; status++) assert(strlen(product_message(status)) > 5);
    assert(strstr(product_message(PRODUCT_BAD_INDEX), "not a status"));
    multiply(product);
    product_close(NULL), product_close(product), lookup_close(model);
}

static void callers(void) {
    product_model *model = open_product(0);
    in_four_threads(model);
    product_close(model);
    in_four_threads(NULL);
    await_one_thread();
}

static void threads(void) {
    cpu_set_t all, one;
    sched_getaffinity(0, sizeof all, &all);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    struct { cpu_set_t *mask; int asked, least, most; } rows[] = {
        {&all, 1, 1, 1},
        {&all, 0, CPU_COUNT(&all) > 1 ? 2 : 1, CPU_COUNT(&all)},
        {&one, 0, 1, 1},
        {&all, 2, CPU_COUNT(&all) > 1 ? 2 : 1, 2},
        {&all, 1 << 30, CPU_COUNT(&all) > 1 ? 2 : 1, CPU_COUNT(&all)},
    };
    for (int n = 0; n < 5; n++) {
        sched_setaffinity(0, sizeof all, rows[n].mask);
        product_model *model = open_product(rows[n].asked);
        multiply(model);
        assert(rows[n].least <= count_threads() && count_threads() <= rows[n].most);
        product_close(model);
        await_one_thread();
    }
}

static void memory(void) {
    size_t before = allocated();
    product_model *model = open_product(1);
    multiply(model);
    assert(allocated() - before > WEIGHT_BYTES && allocated() - before < 1.6 * WEIGHT_BYTES);
    product_close(model);
    assert(product_open(&model, "lookup.weights", 1) == PRODUCT_WRONG_WEIGHTS);
    assert(allocated() - before < 8192); /* malloc counts the small blocks that it caches */
}

static void forks(void) {
    product_model *model = open_product(0);
    multiply(model);
    int status, child = fork();
    multiply(model);
    product_close(model);
    assert(!child || (wait(&status) == child && !status));
}

int main(int argc, char **argv) {
    struct { const char *name; void (*run)(void); } parts[] = {
        {"statuses", statuses}, {"callers", callers}, {"threads", threads},
        {"memory", memory},     {"forks", forks},
    };
    for (int n = 0; n < 5; n++)
        if (argc == 2 && !strcmp(argv[1], parts[n].name)) return parts[n].run(), 0;
    return 1;
}
