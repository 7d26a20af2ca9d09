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
    X86_64_BAD_INDEX = 100
};

/* The number of elements in each argument. */
#define X86_64_INPUT0_SIZE 6
#define X86_64_INPUT1_SIZE 2
#define X86_64_OUTPUT0_SIZE 8
#define X86_64_OUTPUT1_SIZE 2

typedef struct x86_64_model x86_64_model;

/* Checks the processor and makes a model, or sets *model to null.
   `weights` is the path of x86_64.weights.
   A call uses at most `threads` threads; 0 stands for the cores of the affinity mask. */
int x86_64_open(x86_64_model **model, const char *weights, int threads);

/* Arrays are dense and row-major, and outputs overlap nothing. Threads may call this at once. */
int x86_64_run(
    x86_64_model *model,
    const float *input0 /* x: float32[2, 3] */,
    const int64_t *input1 /* at: int64[2] */,
    float *output0 /* y: float32[2, 4] */,
    float *output1 /* found: float32[2] */
);

/* Frees the model, once its calls have returned. The last to close also ends the threads. */
void x86_64_close(x86_64_model *model);

/* What a status means. The text is never freed. */
const char *x86_64_message(int status);

#ifdef __cplusplus
}
#endif

#endif
