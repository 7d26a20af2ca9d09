/* Exported by tensorsched for x86_64 (x86-64). Link with x86_64.o -lm -pthread, or with -lx86_64. */
#ifndef TENSORSCHED_EXPORT_x86_64
#define TENSORSCHED_EXPORT_x86_64

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each status from X86_64_BAD_INDEX up is a place where an index from data was out of range. */
enum {
    X86_64_OK = 0,
    X86_64_BAD_ARGUMENT = 1,
    X86_64_NO_MEMORY = 2,
    X86_64_UNSUPPORTED_CPU = 3,
    X86_64_UNREADABLE_WEIGHTS = 4,
    X86_64_WRONG_WEIGHTS = 5,
    X86_64_DAMAGED_WEIGHTS = 6,
    X86_64_SIZE_OUT_OF_RANGE = 7,
    X86_64_TOO_LARGE = 8,
    X86_64_UNFIT_SIZES = 9,
    X86_64_BAD_INDEX = 100
};

/* Each call takes an array of sizes:
   sizes[0]: rows from 0 to 100000
   sizes[1]: n from 0 to 1099511627776
   They must meet the condition: rows - n >= 0 */
#define X86_64_SIZE_COUNT 2
#define X86_64_INPUT_COUNT 2
#define X86_64_OUTPUT_COUNT 2

/* One argument at some sizes. `size` is its number of elements. */
typedef struct x86_64_shape {
    int64_t size, bytes, rank, extents[32];
} x86_64_shape;

typedef struct x86_64_model x86_64_model;

/* Checks the processor and makes a model, or sets *model to null.
   `weights` is the path of x86_64.weights.
   A call uses at most `threads` threads; 0 stands for the cores of the affinity mask. */
int x86_64_open(x86_64_model **model, const char *weights, int threads);

/* Writes the shape of each input and each output at these sizes. Either array may be null. */
int x86_64_shapes(
    const x86_64_model *model,
    const int64_t *sizes,
    x86_64_shape *inputs,
    x86_64_shape *outputs
);

/* Arrays are dense and row-major, and outputs overlap nothing. Threads may call this at once. */
int x86_64_run(
    x86_64_model *model,
    const int64_t *sizes,
    const float *input0 /* x: float32[rows, 3] */,
    const int64_t *input1 /* at: int64[n] */,
    float *output0 /* subtract: float32[rows, 40] */,
    float *output1 /* gather: float32[n] */
);

/* Frees the model, once its calls have returned. The last to close also ends the threads. */
void x86_64_close(x86_64_model *model);

/* What a status means. The text is never freed. */
const char *x86_64_message(int status);

#ifdef __cplusplus
}
#endif

#endif
