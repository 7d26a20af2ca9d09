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
    AARCH64_BAD_INDEX = 100
};

/* The number of elements in each argument. */
#define AARCH64_INPUT0_SIZE 6
#define AARCH64_INPUT1_SIZE 2
#define AARCH64_OUTPUT0_SIZE 8
#define AARCH64_OUTPUT1_SIZE 2

typedef struct aarch64_model aarch64_model;

/* Checks the processor and makes a model, or sets *model to null.
   `weights` is the path of aarch64.weights.
   A call uses at most `threads` threads; 0 stands for the cores of the affinity mask. */
int aarch64_open(aarch64_model **model, const char *weights, int threads);

/* Arrays are dense and row-major, and outputs overlap nothing. Threads may call this at once. */
int aarch64_run(
    aarch64_model *model,
    const float *input0 /* x: float32[2, 3] */,
    const int64_t *input1 /* at: int64[2] */,
    float *output0 /* y: float32[2, 4] */,
    float *output1 /* found: float32[2] */
);

/* Frees the model, once its calls have returned. The last to close also ends the threads. */
void aarch64_close(aarch64_model *model);

/* What a status means. The text is never freed. */
const char *aarch64_message(int status);

#ifdef __cplusplus
}
#endif

#endif
