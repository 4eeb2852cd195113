// Attention's tasks with products in bf16. Scores, the softmax and all sums are in fp32.

#include "attention.h"

#ifdef BF16_PRODUCTS

#include "tiles.h"

// A packed operand of a product. Its panels are `depth` deep.
typedef struct {
    Tile *tiles;
    long depth;
} Packed;

INLINE Packed take_packed(float **memory, long lines, long depth) {
    return (Packed){(Tile *)take(memory, lines * depth / 2), depth};
}

// From this line and this step of the depth on. Both are multiples of SIDE.
INLINE Packed from(Packed x, long line, long step) {
    x.tiles += line / SIDE * tiles_in_panel(x.depth) + tiles_in_panel(step);
    return x;
}

static void pack(Hand hand, long lines, long depth, Operand x, Packed to) {
    for (long line = 0; line < lines; line += SIDE) {
        pack_panel(hand, MIN(SIDE, lines - line), depth, at(x, line, 0), from(to, line, 0).tiles);
    }
}

// c [m, n] has room for whole squares, and its rows lie `stride` apart.
static void multiply(long m, long n, long k, Packed left, Packed right, float *c, long stride, long add) {
    for (long i = 0; i < m; i += SIDE) {
        for (long j = 0; j < n; j += SIDE) {
            multiply_panels(k, from(left, i, 0).tiles, from(right, j, 0).tiles, c + i * stride + j, stride, add, NULL);
        }
    }
}

INLINE Operand values_at(const Value *data, long stride) { return (Operand){(char *)data, stride, 1, sizeof(Value)}; }
INLINE Operand floats_at(float *data, long stride) { return (Operand){(char *)data, stride, 1, sizeof(float)}; }

// Whole panels of keys around them.
INLINE Range widened(Range keys) { return (Range){keys.start / SIDE * SIDE, round_up(keys.stop, SIDE)}; }

// One query's scores are scaled here, in fp32, as scaling the query would round it again.
INLINE void scale_and_mask(const Attention *a, Task t, long query, float *scores, Range keys) {
#pragma omp simd
    for (long j = keys.start; j < keys.stop; j++) scores[j] *= a->scale;
    mask(scores, keys, seen(a, query, query, t.length));
}

long task_floats(Task t) { return (4 * t.padded_size + 3 * BLOCK) * t.stride + 2 * BLOCK * t.padded_size; }

void forward_task(const Attention *a, Task t, float *memory) {
    long size = a->head_size, padded = t.padded_size;
    Packed keys_by_token = take_packed(&memory, t.padded_length, padded);
    Packed values_by_channel = take_packed(&memory, padded, t.padded_length);
    Packed queries = take_packed(&memory, BLOCK, padded);
    Packed probs = take_packed(&memory, BLOCK, t.padded_length);
    float *scores = take(&memory, BLOCK * t.stride);
    float *output = take(&memory, BLOCK * padded);
    claim_tiles();
    pack(RIGHT, t.length, size, values_at(a->k + t.key_offset, t.key_stride), keys_by_token);
    pack(RIGHT, size, t.length, transposed(values_at(a->v + t.key_offset, t.key_stride)), values_by_channel);

    for (long first = 0; first < t.length; first += BLOCK) {
        long rows = MIN(BLOCK, t.length - first), offset = t.query_offset + first * t.query_stride;
        Range keys = widened(seen(a, first, first + rows - 1, t.length));
        long count = keys.stop - keys.start;
        pack(LEFT, rows, size, values_at(a->q + offset, t.query_stride), queries);
        multiply(rows, count, size, queries, from(keys_by_token, keys.start, 0), scores + keys.start, t.stride, 0);
        for (long i = 0; i < rows; i++) {
            scale_and_mask(a, t, first + i, scores + i * t.stride, keys);
            a->logsumexp[t.row + (first + i) * a->heads] = softmax(scores + i * t.stride, keys);
        }
        pack(LEFT, rows, count, floats_at(scores + keys.start, t.stride), probs);
        multiply(rows, size, count, probs, from(values_by_channel, 0, keys.start), output, padded, 0);
        copy_out(rows, size, output, padded, 1, a->output + offset, t.query_stride);
    }
    release_tiles();
}

void backward_task(const Attention *a, Gradients grads, Task t, float *memory) {
    long size = a->head_size, padded = t.padded_size;
    float *grad_keys = take(&memory, t.padded_length * padded);
    float *grad_values = take(&memory, t.padded_length * padded);
    Packed keys_by_token = take_packed(&memory, t.padded_length, padded);
    Packed keys_by_channel = take_packed(&memory, padded, t.padded_length);
    Packed values_by_token = take_packed(&memory, t.padded_length, padded);
    float *probs = take(&memory, BLOCK * t.stride);
    float *grad_scores = take(&memory, BLOCK * t.stride);
    float *grad_queries = take(&memory, BLOCK * padded);
    // The block's queries or gradients, and its probabilities or their gradients, each in both orientations.
    Packed by_query = take_packed(&memory, BLOCK, padded), by_channel = take_packed(&memory, padded, BLOCK);
    Packed wide = take_packed(&memory, BLOCK, t.padded_length), tall = take_packed(&memory, t.padded_length, BLOCK);
    memset(grad_keys, 0, t.padded_length * padded * sizeof(float));
    memset(grad_values, 0, t.padded_length * padded * sizeof(float));
    claim_tiles();
    Operand k = values_at(a->k + t.key_offset, t.key_stride);
    pack(RIGHT, t.length, size, k, keys_by_token);
    pack(RIGHT, size, t.length, transposed(k), keys_by_channel);
    pack(RIGHT, t.length, size, values_at(a->v + t.key_offset, t.key_stride), values_by_token);

    for (long first = 0; first < t.length; first += BLOCK) {
        long rows = MIN(BLOCK, t.length - first), offset = t.query_offset + first * t.query_stride;
        Range keys = widened(seen(a, first, first + rows - 1, t.length));
        long count = keys.stop - keys.start, column = keys.start, row = keys.start * padded;
        Operand queries = values_at(a->q + offset, t.query_stride);
        Operand grad_output = values_at(grads.output + offset, t.query_stride);
        Operand p = floats_at(probs + column, t.stride), ds = floats_at(grad_scores + column, t.stride);

        pack(LEFT, rows, size, queries, by_query);
        multiply(rows, count, size, by_query, from(keys_by_token, column, 0), probs + column, t.stride, 0);
        pack(LEFT, rows, size, grad_output, by_query);
        multiply(rows, count, size, by_query, from(values_by_token, column, 0), grad_scores + column, t.stride, 0);
        for (long i = 0; i < rows; i++) {
            float logsumexp = a->logsumexp[t.row + (first + i) * a->heads];
            scale_and_mask(a, t, first + i, probs + i * t.stride, keys);
            softmax_backward(probs + i * t.stride, grad_scores + i * t.stride, keys, logsumexp);
        }

        pack(LEFT, count, rows, transposed(p), tall);
        pack(RIGHT, size, rows, transposed(grad_output), by_channel);
        multiply(count, size, rows, tall, by_channel, grad_values + row, padded, 1);

        pack(LEFT, count, rows, transposed(ds), tall);
        pack(RIGHT, size, rows, transposed(queries), by_channel);
        multiply(count, size, rows, tall, by_channel, grad_keys + row, padded, 1);

        pack(LEFT, rows, count, ds, wide);
        multiply(rows, size, count, wide, from(keys_by_channel, 0, column), grad_queries, padded, 0);
        copy_out(rows, size, grad_queries, padded, a->scale, grads.q + offset, t.query_stride);
    }
    release_tiles();
    copy_out(t.length, size, grad_keys, padded, a->scale, grads.k + t.query_offset, t.query_stride);
    copy_out(t.length, size, grad_values, padded, 1, grads.v + t.query_offset, t.query_stride);
}

#endif
