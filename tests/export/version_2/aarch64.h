/* Exported by tensorsched for aarch64 (generic). Link with aarch64.o -lm -pthread, or with -laarch64. */
#ifndef TENSORSCHED_EXPORT_aarch64
#define TENSORSCHED_EXPORT_aarch64

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each status from AARCH64_BAD_INDEX up is a place where an index from data was out of range. */
enum {
    AARCH64_OK = 0,
    AARCH64_BAD_ARGUMENT = 1,
    AARCH64_NO_MEMORY = 2,
    AARCH64_UNSUPPORTED_CPU = 3,
    AARCH64_UNREADABLE_WEIGHTS = 4,
    AARCH64_WRONG_WEIGHTS = 5,
    AARCH64_DAMAGED_WEIGHTS = 6,
    AARCH64_SIZE_OUT_OF_RANGE = 7,
    AARCH64_TOO_LARGE = 8,
    AARCH64_UNFIT_SIZES = 9,
    AARCH64_BAD_INDEX = 100
};

/* Each call takes an array of sizes:
   sizes[0]: rows from 0 to 100000
   sizes[1]: n from 0 to 1099511627776
   They must meet the condition: rows - n >= 0 */
#define AARCH64_SIZE_COUNT 2
#define AARCH64_INPUT_COUNT 2
#define AARCH64_OUTPUT_COUNT 2

/* One argument at some sizes. `size` is its number of elements. */
typedef struct aarch64_shape {
    int64_t size, bytes, rank, extents[32];
} aarch64_shape;

typedef struct aarch64_model aarch64_model;

/* Checks the processor and makes a model, or sets *model to null.
   `weights` is the path of aarch64.weights.
   A call uses at most `threads` threads; 0 stands for the cores of the affinity mask. */
int aarch64_open(aarch64_model **model, const char *weights, int threads);

/* Writes the shape of each input and each output at these sizes. Either array may be null. */
int aarch64_shapes(
    const aarch64_model *model,
    const int64_t *sizes,
    aarch64_shape *inputs,
    aarch64_shape *outputs
);

/* Arrays are dense and row-major, and outputs overlap nothing. Threads may call this at once. */
int aarch64_run(
    aarch64_model *model,
    const int64_t *sizes,
    const float *input0 /* x: float32[rows, 3] */,
    const int64_t *input1 /* at: int64[n] */,
    float *output0 /* subtract: float32[rows, 40] */,
    float *output1 /* gather: float32[n] */
);

/* Frees the model, once its calls have returned. The last to close also ends the threads. */
void aarch64_close(aarch64_model *model);

/* What a status means. The text is never freed. */
const char *aarch64_message(int status);

#ifdef __cplusplus
}
#endif

#endif
