// Attention's tasks with products in fp32.

#include "attention.h"

#ifndef BF16_PRODUCTS

// Whole vectors of keys around them. The task's copies are padded to allow that.
INLINE Range widened(Range keys) { return (Range){keys.start / LANES * LANES, round_up(keys.stop, LANES)}; }

static void copy_in(long rows, long size, const Value *from, long stride, float scale, float *to, long padded_size) {
    for (long i = 0; i < rows; i++) {
        __builtin_prefetch(from + (i + 8) * stride);
#pragma omp simd
        for (long j = 0; j < size; j++) to[i * padded_size + j] = scale * load(from[i * stride + j]);
        for (long j = size; j < padded_size; j++) to[i * padded_size + j] = 0;
    }
}

// Keys or values, as [padded length, padded size].
static void copy_keys(const Attention *a, Task t, const Value *from, float *to) {
    copy_in(t.length, a->head_size, from + t.key_offset, t.key_stride, 1, to, t.padded_size);
    memset(to + t.length * t.padded_size, 0, (t.padded_length - t.length) * t.padded_size * sizeof(float));
}

long task_floats(Task t) { return (5 * t.padded_size + 2 * BLOCK) * t.stride + 2 * BLOCK * t.padded_size; }

void forward_task(const Attention *a, Task t, float *memory) {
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

void backward_task(const Attention *a, Gradients grads, Task t, float *memory) {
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
            float logsumexp = a->logsumexp[t.row + (first + i) * a->heads];
            mask(probs + i * t.stride, keys, seen(a, first + i, first + i, t.length));
            softmax_backward(probs + i * t.stride, grad_scores + i * t.stride, keys, logsumexp);
        }
        multiply_in_cache(count, padded, rows, p_transposed, grad_block, (Matrix){grad_values + row, padded, 1}, 1);
        multiply_in_cache(count, padded, rows, ds_transposed, queries, (Matrix){grad_keys + row, padded, 1}, 1);
        multiply_in_cache(rows, padded, count, ds, (Matrix){own_keys + row, padded, 1}, grad_block, 0);
        copy_out(rows, size, grad_block.data, padded, a->scale, grads.q + offset, t.query_stride);
    }
    copy_out(t.length, size, grad_keys, padded, 1, grads.k + t.query_offset, t.query_stride);
    copy_out(t.length, size, grad_values, padded, 1, grads.v + t.query_offset, t.query_stride);
}

#endif
