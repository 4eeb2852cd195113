// What attention's tasks share, whether they multiply in fp32 or in bf16. A task is one head of one document.
#pragma once

#include "common.h"

// Queries in a block, and the multiple to which a task pads its keys and their size.
#ifdef BF16_PRODUCTS
#define BLOCK 64
#define PADDING 32
#else
#define BLOCK 48
#define PADDING 16
#endif

typedef struct {
    const long *starts, *lengths;  // of each document, in tokens
    long heads, key_heads, head_size, causal, window;
    float scale;
    const Value *q, *k, *v;  // [tokens, heads or key heads, head size], contiguous
    Value *output;
    float *logsumexp;  // [tokens, heads]
} Attention;

typedef struct {
    long start, stop;
} Range;

// The keys that any of the queries [first, last] sees.
INLINE Range seen(const Attention *a, long first, long last, long length) {
    return (Range){MAX(0, first - a->window + 1), a->causal ? last + 1 : MIN(length, last + a->window)};
}

// All four are shaped like the queries. The caller adds up those of the heads that share a key head.
typedef struct {
    const Value *output;
    Value *q, *k, *v;
} Gradients;

// The sizes of a task's copies, and where its head begins in the tensors.
typedef struct {
    long length, padded_length, padded_size;
    long stride;  // of a matrix with a column for each key: an odd number of cache lines, so that rows do not collide
    long row, query_offset, query_stride, key_offset, key_stride;
} Task;

INLINE Task task_of(const Attention *a, long number) {
    long document = number / a->heads, head = number % a->heads;
    long start = a->starts[document], length = a->lengths[document];
    long key_head = head / (a->heads / a->key_heads);
    return (Task){
        .length = length,
        .padded_length = round_up(length, PADDING),
        .padded_size = round_up(a->head_size, PADDING),
        .stride = round_up(length, 32) + 16,
        .row = start * a->heads + head,
        .query_offset = (start * a->heads + head) * a->head_size,
        .query_stride = a->heads * a->head_size,
        .key_offset = (start * a->key_heads + key_head) * a->head_size,
        .key_stride = a->key_heads * a->head_size,
    };
}

// Hands out the next `count` floats of a task's memory.
INLINE float *take(float **memory, long count) {
    *memory += count;
    return *memory - count;
}

INLINE void copy_out(long rows, long size, const float *from, long padded_size, float scale, Value *to, long stride) {
    for (long i = 0; i < rows; i++) {
#pragma omp simd
        for (long j = 0; j < size; j++) to[i * stride + j] = store(scale * from[i * padded_size + j]);
    }
}

// Hides the scores of the block's keys that this query does not see.
INLINE void mask(float *scores, Range block, Range own) {
    for (long j = block.start; j < own.start; j++) scores[j] = -INFINITY;
    for (long j = own.stop; j < block.stop; j++) scores[j] = -INFINITY;
}

// In place. Returns the logsumexp.
INLINE float softmax(float *scores, Range keys) {
    float largest = -INFINITY, sum = 0;
#pragma omp simd reduction(max : largest)
    for (long j = keys.start; j < keys.stop; j++) largest = MAX(largest, scores[j]);
#pragma omp simd reduction(+ : sum)
    for (long j = keys.start; j < keys.stop; j++) {
        scores[j] = exponential(scores[j] - largest);
        sum += scores[j];
    }
    float inverse = 1 / sum;
#pragma omp simd
    for (long j = keys.start; j < keys.stop; j++) scores[j] *= inverse;
    return largest + logf(sum);
}

// In place: the scores become the probabilities, and the gradient of those becomes that of the scores.
INLINE void softmax_backward(float *scores, float *grad, Range keys, float logsumexp) {
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (long j = keys.start; j < keys.stop; j++) {
        scores[j] = exponential(scores[j] - logsumexp);
        mean += scores[j] * grad[j];
    }
#pragma omp simd
    for (long j = keys.start; j < keys.stop; j++) grad[j] = scores[j] * (grad[j] - mean);
}

// The floats of memory that either pass of a task may take.
long task_floats(Task t);
void forward_task(const Attention *a, Task t, float *memory);
void backward_task(const Attention *a, Gradients grads, Task t, float *memory);
