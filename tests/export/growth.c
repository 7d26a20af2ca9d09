/* An export with sizes, through its header. test_sizes.py makes it and tells what it does. */
#undef NDEBUG
#include <assert.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "outer.h"

static outer_model *model;

/* Row i of the result is i * (0, 1, 2, ...) + 1, by way of a temporary of the same size. */
static void multiply(int64_t rows, int64_t columns) {
    int64_t sizes[OUTER_SIZE_COUNT] = {rows, columns};
    outer_shape inputs[OUTER_INPUT_COUNT], outputs[OUTER_OUTPUT_COUNT];
    assert(outer_shapes(model, sizes, inputs, outputs) == OUTER_OK);
    assert(inputs[0].rank == 1 && inputs[0].size == rows && inputs[1].extents[0] == columns);
    assert(outputs[0].rank == 2 && outputs[0].size == rows * columns);
    assert(outputs[0].extents[0] == rows && outputs[0].extents[1] == columns);
    float *x = malloc(inputs[0].bytes), *y = malloc(inputs[1].bytes), *z = malloc(outputs[0].bytes);
    for (int i = 0; i < rows; i++) x[i] = i;
    for (int j = 0; j < columns; j++) y[j] = j;
    assert(outer_run(model, sizes, x, y, z) == OUTER_OK);
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) assert(z[i * columns + j] == i * j + 1);
    free(x), free(y), free(z);
}

static void *multiply_at_many_sizes(void *seed) {
    for (size_t n = 0; n < 60; n++) multiply((n * 37 + (size_t)seed * 101) % 400, n * 53 % 300);
    return NULL;
}

static void callers(void) {
    pthread_t threads[4];
    for (size_t n = 0; n < 4; n++)
        assert(!pthread_create(&threads[n], NULL, multiply_at_many_sizes, (void *)n));
    for (size_t n = 0; n < 4; n++) pthread_join(threads[n], NULL);
}

static size_t allocated(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

/* An arena of whole huge pages is padded by up to one, and aligned within one more. */
static void memory(void) {
    enum { MIB = 1 << 20, COLUMNS = 4096, ROWS_IN_A_MIB = MIB / 4 / COLUMNS };
    size_t before = allocated();
    multiply(3, 5);
    assert(allocated() < before + MIB);
    for (int mib = 1; mib <= 16; mib *= 2) multiply(mib * ROWS_IN_A_MIB, COLUMNS);
    size_t grown = allocated();
    assert(grown > before + 16 * MIB && grown < before + 21 * MIB);
    for (int mib = 1; mib <= 16; mib *= 2) multiply(mib * ROWS_IN_A_MIB, COLUMNS);
    assert(allocated() < grown + MIB);
    outer_close(model), model = NULL;
    assert(allocated() < before + MIB);
}

static void expect(int status, int64_t rows, int64_t columns) {
    int64_t sizes[] = {rows, columns};
    float x[1], y[1], z[1];
    assert(outer_shapes(model, sizes, NULL, NULL) == status);
    assert(outer_run(model, sizes, memset(x, 0, 4), memset(y, 0, 4), z) == status);
}

static void statuses(void) {
    int64_t sizes[] = {2, 3}, none[] = {0, 3};
    float x[2] = {0}, both[9] = {0};
    outer_shape result;
    expect(OUTER_OK, 1, 1);
    expect(OUTER_SIZE_OUT_OF_RANGE, -1, 1);
    expect(OUTER_SIZE_OUT_OF_RANGE, 1, INT64_MIN);
    expect(OUTER_SIZE_OUT_OF_RANGE, 1, INT64_MAX);
    expect(OUTER_SIZE_OUT_OF_RANGE, 1, 5000001);
    expect(OUTER_TOO_LARGE, 1 << 20, 5000000);
    assert(outer_shapes(model, sizes, NULL, &result) == OUTER_OK && result.bytes == 24);
    assert(outer_shapes(NULL, sizes, NULL, &result) == OUTER_BAD_ARGUMENT);
    assert(outer_shapes(model, NULL, NULL, &result) == OUTER_BAD_ARGUMENT);
    assert(outer_run(NULL, sizes, x, both, both + 3) == OUTER_BAD_ARGUMENT);
    assert(outer_run(model, NULL, x, both, both + 3) == OUTER_BAD_ARGUMENT);
    assert(outer_run(model, sizes, NULL, both, both + 3) == OUTER_BAD_ARGUMENT);
    assert(outer_run(model, sizes, x, both, both + 2) == OUTER_BAD_ARGUMENT);
    assert(outer_run(model, sizes, x, both, both + 3) == OUTER_OK);
    assert(outer_run(model, none, NULL, both, NULL) == OUTER_OK);
    for (int n = OUTER_SIZE_OUT_OF_RANGE; n <= OUTER_TOO_LARGE; n++) puts(outer_message(n));
    assert(strstr(outer_message(OUTER_UNFIT_SIZES + 1), "not a status"));
}

int main(int argc, char **argv) {
    assert(argc == 2 && outer_open(&model, NULL, 0) == OUTER_OK);
    (!strcmp(argv[1], "callers") ? callers : !strcmp(argv[1], "memory") ? memory : statuses)();
    outer_close(model);
    return 0;
}
