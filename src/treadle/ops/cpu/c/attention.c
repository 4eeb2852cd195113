// Attention within documents. A task is one head of one document. Its keys and values are copied into the cache, and a
// block of queries then meets only the keys that it can see. The backward pass computes the probabilities again.

#include "common.h"

#define BLOCK 48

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

// Whole vectors of keys around them. The task's copies are padded to allow that.
INLINE Range widened(Range keys) { return (Range){keys.start / LANES * LANES, round_up(keys.stop, LANES)}; }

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
        .padded_length = round_up(length, 16),
        .padded_size = round_up(a->head_size, 16),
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

static void copy_in(long rows, long size, const Value *from, long stride, float scale, float *to, long padded_size) {
    for (long i = 0; i < rows; i++) {
        __builtin_prefetch(from + (i + 8) * stride);
#pragma omp simd
        for (long j = 0; j < size; j++) to[i * padded_size + j] = scale * load(from[i * stride + j]);
        for (long j = size; j < padded_size; j++) to[i * padded_size + j] = 0;
    }
}

static void copy_out(long rows, long size, const float *from, long padded_size, float scale, Value *to, long stride) {
    for (long i = 0; i < rows; i++) {
#pragma omp simd
        for (long j = 0; j < size; j++) to[i * stride + j] = store(scale * from[i * padded_size + j]);
    }
}

// Keys or values, as [padded length, padded size].
static void copy_keys(const Attention *a, Task t, const Value *from, float *to) {
    copy_in(t.length, a->head_size, from + t.key_offset, t.key_stride, 1, to, t.padded_size);
    memset(to + t.length * t.padded_size, 0, (t.padded_length - t.length) * t.padded_size * sizeof(float));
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

static void forward_task(const Attention *a, Task t, float *memory) {
    long size = a->head_size, padded = t.padded_size;
    float *values = take(&memory, t.padded_length * padded);
    float *keys_transposed = take(&memory, padded * t.stride);
    float *scores = take(&memory, BLOCK * t.stride);
    float *block = take(&memory, BLOCK * padded);  // the queries, and then their output
    copy_keys(a, t, a->k, values);
    transpose(t.padded_length, padded, values, padded, keys_transposed, t.stride);
    copy_keys(a, t, a->v, values);

    for (long first = 0; first < t.length; first += BLOCK) {
        long rows = MIN(BLOCK, t.length - first), offset = t.query_offset + first * t.query_stride;
        Range keys = widened(seen(a, first, first + rows - 1, t.length));
        long count = keys.stop - keys.start;
        Matrix queries = {block, padded, 1}, probs = {scores + keys.start, t.stride, 1};
        copy_in(rows, size, a->q + offset, t.query_stride, a->scale, block, padded);
        multiply_in_cache(rows, count, size, queries, (Matrix){keys_transposed + keys.start, t.stride, 1}, probs, 0);
        for (long i = 0; i < rows; i++) {
            mask(scores + i * t.stride, keys, seen(a, first + i, first + i, t.length));
            a->logsumexp[t.row + (first + i) * a->heads] = softmax(scores + i * t.stride, keys);
        }
        multiply_in_cache(rows, padded, count, probs, (Matrix){values + keys.start * padded, padded, 1}, queries, 0);
        copy_out(rows, size, block, padded, 1, a->output + offset, t.query_stride);
    }
}

// All four are shaped like the queries. The caller adds up those of the heads that share a key head.
typedef struct {
    const Value *output;
    Value *q, *k, *v;
} Gradients;

static void backward_task(const Attention *a, Gradients grads, Task t, float *memory) {
    long size = a->head_size, padded = t.padded_size;
    float *grad_keys = take(&memory, t.padded_length * padded);
    float *grad_values = take(&memory, t.padded_length * padded);
    float *own_keys = take(&memory, t.padded_length * padded);
    float *keys_transposed = take(&memory, padded * t.stride);
    float *values_transposed = take(&memory, padded * t.stride);
    float *probs = take(&memory, BLOCK * t.stride);
    float *grad_scores = take(&memory, BLOCK * t.stride);
    Matrix queries = {take(&memory, BLOCK * padded), padded, 1};
    Matrix grad_block = {take(&memory, BLOCK * padded), padded, 1};  // of the output, and then of the queries
    memset(grad_keys, 0, t.padded_length * padded * sizeof(float));
    memset(grad_values, 0, t.padded_length * padded * sizeof(float));
    copy_keys(a, t, a->v, own_keys);
    transpose(t.padded_length, padded, own_keys, padded, values_transposed, t.stride);
    copy_keys(a, t, a->k, own_keys);
    transpose(t.padded_length, padded, own_keys, padded, keys_transposed, t.stride);

    for (long first = 0; first < t.length; first += BLOCK) {
        long rows = MIN(BLOCK, t.length - first), offset = t.query_offset + first * t.query_stride;
        Range keys = widened(seen(a, first, first + rows - 1, t.length));
        long count = keys.stop - keys.start, column = keys.start, row = keys.start * padded;
        Matrix p = {probs + column, t.stride, 1}, p_transposed = {probs + column, 1, t.stride};
        Matrix ds = {grad_scores + column, t.stride, 1}, ds_transposed = {grad_scores + column, 1, t.stride};
        copy_in(rows, size, a->q + offset, t.query_stride, a->scale, queries.data, padded);
        copy_in(rows, size, grads.output + offset, t.query_stride, 1, grad_block.data, padded);
        multiply_in_cache(rows, count, size, queries, (Matrix){keys_transposed + column, t.stride, 1}, p, 0);
        multiply_in_cache(rows, count, size, grad_block, (Matrix){values_transposed + column, t.stride, 1}, ds, 0);
        for (long i = 0; i < rows; i++) {
            float *prob = probs + i * t.stride, *grad = grad_scores + i * t.stride;
            float logsumexp = a->logsumexp[t.row + (first + i) * a->heads], mean = 0;
            mask(prob, keys, seen(a, first + i, first + i, t.length));
#pragma omp simd reduction(+ : mean)
            for (long j = keys.start; j < keys.stop; j++) {
                prob[j] = exponential(prob[j] - logsumexp);
                mean += prob[j] * grad[j];
            }
#pragma omp simd
            for (long j = keys.start; j < keys.stop; j++) grad[j] = prob[j] * (grad[j] - mean);
        }
        multiply_in_cache(count, padded, rows, p_transposed, grad_block, (Matrix){grad_values + row, padded, 1}, 1);
        multiply_in_cache(count, padded, rows, ds_transposed, queries, (Matrix){grad_keys + row, padded, 1}, 1);
        multiply_in_cache(rows, padded, count, ds, (Matrix){own_keys + row, padded, 1}, grad_block, 0);
        copy_out(rows, size, grad_block.data, padded, a->scale, grads.q + offset, t.query_stride);
    }
    copy_out(t.length, size, grad_keys, padded, 1, grads.k + t.query_offset, t.query_stride);
    copy_out(t.length, size, grad_values, padded, 1, grads.v + t.query_offset, t.query_stride);
}

// The backward pass if there is a `grad_output`, else the forward pass. The first document is the longest.
// Returns 1 if there was not enough memory.
int attention(long threads, long documents, const long *starts, const long *lengths, long heads, long key_heads,
              long head_size, long causal, long window, float scale, const Value *q, const Value *k, const Value *v,
              Value *output, float *logsumexp, const Value *grad_output, Value *grad_q, Value *grad_k, Value *grad_v) {
    if (documents == 0) return 0;
    Attention a = {starts, lengths, heads, key_heads, head_size, causal, window, scale, q, k, v, output, logsumexp};
    Task longest = task_of(&a, 0);
    long floats = (5 * longest.padded_size + 2 * BLOCK) * longest.stride + 2 * BLOCK * longest.padded_size;
    threads = MIN(threads, documents * heads);
    char *memory = malloc(threads * floats * sizeof(float) + 64);
    if (memory == NULL) return 1;
    float *aligned = (float *)round_up((long)memory, 64);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long number = 0; number < documents * heads; number++) {
        float *own = aligned + omp_get_thread_num() * floats;
        if (grad_output == NULL) {
            forward_task(&a, task_of(&a, number), own);
        } else {
            backward_task(&a, (Gradients){grad_output, grad_q, grad_k, grad_v}, task_of(&a, number), own);
        }
    }
    free(memory);
    return 0;
}
