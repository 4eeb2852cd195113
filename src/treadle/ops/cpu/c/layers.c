// The operators between the products, each in one pass over memory. Tensors are contiguous unless a stride is given.

#include "common.h"

// `scales` [rows] is kept for the backward pass.
void rms_norm(long threads, long rows, long width, const Value *x, const float *weight, float eps, Value *y,
              float *scales) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (long row = 0; row < rows; row++) {
        const Value *in = x + row * width;
        Value *out = y + row * width;
        float scale = scales[row] = 1 / sqrtf(dot(in, in, width) / width + eps);
#pragma omp simd
        for (long i = 0; i < width; i++) out[i] = store(load(in[i]) * scale * weight[i]);
    }
}

// Each block of rows adds to a row of `grad_weights` of its own, so that the order of the sum is fixed.
void rms_norm_backward(long threads, long rows, long width, long block_rows, const Value *x, const float *weight,
                       const float *scales, const Value *grad_y, Value *grad_x, float *grad_weights) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (long first = 0; first < rows; first += block_rows) {
        float *grad_weight = grad_weights + first / block_rows * width;
        memset(grad_weight, 0, width * sizeof(float));
        for (long row = first; row < MIN(first + block_rows, rows); row++) {
            const Value *in = x + row * width, *grad = grad_y + row * width;
            Value *out = grad_x + row * width;
            float scale = scales[row], along = 0;
#pragma omp simd reduction(+ : along)
            for (long i = 0; i < width; i++) {
                float term = load(grad[i]) * load(in[i]) * scale;
                grad_weight[i] += term;
                along += term * weight[i];
            }
            along *= scale / width;
#pragma omp simd
            for (long i = 0; i < width; i++) out[i] = store(scale * (load(grad[i]) * weight[i] - load(in[i]) * along));
        }
    }
}

// x, y [tokens, heads, head size]; cos, sin [tokens, pairs]. A `sign` of -1 rotates back.
void rotate(long threads, long tokens, long heads, long head_size, long pairs, const Value *x, long token_stride,
            const float *cos, const float *sin, float sign, Value *y) {
#pragma omp parallel for num_threads(threads_for(tokens * heads * head_size, threads))
    for (long token = 0; token < tokens; token++) {
        const float *c = cos + token * pairs, *s = sin + token * pairs;
        for (long head = 0; head < heads; head++) {
            const Value *in = x + token * token_stride + head * head_size;
            Value *out = y + (token * heads + head) * head_size;
#pragma omp simd
            for (long i = 0; i < pairs; i++) {
                float a = load(in[i]), b = load(in[pairs + i]);
                out[i] = store(a * c[i] - b * s[i] * sign);
                out[pairs + i] = store(b * c[i] + a * s[i] * sign);
            }
            for (long i = 2 * pairs; i < head_size; i++) out[i] = in[i];
        }
    }
}

// y = silu(gate) * up, times each row's factor if `factors` is not null. The rows of gate and up lie `stride` apart.
void swiglu(long threads, long rows, long width, long stride, const Value *gate, const Value *up, const float *factors,
            Value *y) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (long row = 0; row < rows; row++) {
        float factor = factors == NULL ? 1 : factors[row];
#pragma omp simd
        for (long i = 0; i < width; i++) {
            float g = load(gate[row * stride + i]);
            y[row * width + i] = store(g * sigmoid(g) * load(up[row * stride + i]) * factor);
        }
    }
}

void swiglu_backward(long threads, long rows, long width, long stride, const Value *gate, const Value *up,
                     const float *factors, const Value *grad_y, Value *grad_gate, Value *grad_up, float *grad_factors) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (long row = 0; row < rows; row++) {
        float factor = factors == NULL ? 1 : factors[row], grad_factor = 0;
#pragma omp simd reduction(+ : grad_factor)
        for (long i = 0; i < width; i++) {
            float g = load(gate[row * stride + i]), u = load(up[row * stride + i]), s = sigmoid(g);
            float grad = load(grad_y[row * width + i]);
            grad_factor += grad * g * s * u;
            grad_gate[row * width + i] = store(grad * factor * u * s * (1 + g * (1 - s)));
            grad_up[row * width + i] = store(grad * factor * g * s);
        }
        if (factors != NULL) grad_factors[row] = grad_factor;
    }
}

// y = x * sigmoid(gate), where x and y are in fp32 whatever the gate is in.
void sigmoid_gate(long threads, long count, const float *x, const Value *gate, float *y) {
#pragma omp parallel for simd num_threads(threads_for(count, threads))
    for (long i = 0; i < count; i++) y[i] = x[i] * sigmoid(load(gate[i]));
}

void sigmoid_gate_backward(long threads, long count, const float *x, const Value *gate, const float *grad_y,
                           float *grad_x, Value *grad_gate) {
#pragma omp parallel for simd num_threads(threads_for(count, threads))
    for (long i = 0; i < count; i++) {
        float s = sigmoid(load(gate[i]));
        grad_x[i] = grad_y[i] * s;
        grad_gate[i] = store(grad_y[i] * x[i] * s * (1 - s));
    }
}

// y = gate * (x without its part along a direction). Each direction serves `repeats` rows of x.
void gated_rejection(long threads, long count, long repeats, long size, const Value *x, const Value *directions,
                     const float *gates, float eps, Value *y) {
#pragma omp parallel for num_threads(threads_for(count * repeats * size, threads))
    for (long n = 0; n < count; n++) {
        const Value *direction = directions + n * size;
        float inverse = 1 / (dot(direction, direction, size) + eps);
        for (long row = n * repeats; row < (n + 1) * repeats; row++) {
            const Value *in = x + row * size;
            float along = dot(in, direction, size) * inverse;
#pragma omp simd
            for (long i = 0; i < size; i++) {
                y[row * size + i] = store(gates[row] * (load(in[i]) - along * load(direction[i])));
            }
        }
    }
}

void gated_rejection_backward(long threads, long count, long repeats, long size, const Value *x,
                              const Value *directions, const float *gates, float eps, const Value *grad_y,
                              Value *grad_x, Value *grad_directions, float *grad_gates) {
#pragma omp parallel for num_threads(threads_for(count * repeats * size, threads))
    for (long n = 0; n < count; n++) {
        const Value *direction = directions + n * size;
        float inverse = 1 / (dot(direction, direction, size) + eps), sum[size];
        memset(sum, 0, sizeof(sum));
        for (long row = n * repeats; row < (n + 1) * repeats; row++) {
            const Value *in = x + row * size, *grad = grad_y + row * size;
            float along = dot(in, direction, size) * inverse, overlap = dot(grad, direction, size);
            float grad_along = overlap * inverse, gate = gates[row];
            grad_gates[row] = dot(grad, in, size) - along * overlap;
#pragma omp simd
            for (long i = 0; i < size; i++) {
                float g = load(grad[i]), d = load(direction[i]);
                grad_x[row * size + i] = store(gate * (g - grad_along * d));
                sum[i] -= gate * (along * g + grad_along * (load(in[i]) - 2 * along * d));
            }
        }
#pragma omp simd
        for (long i = 0; i < size; i++) grad_directions[n * size + i] = store(sum[i]);
    }
}

// y [count, size] is the sum of x [count, repeats, size] over its middle axis.
void sum_repeats(long threads, long count, long repeats, long size, const Value *x, Value *y) {
#pragma omp parallel for num_threads(threads_for(count * repeats * size, threads))
    for (long n = 0; n < count; n++) {
        float sum[size];
        memset(sum, 0, sizeof(sum));
        for (long row = n * repeats; row < (n + 1) * repeats; row++) {
#pragma omp simd
            for (long i = 0; i < size; i++) sum[i] += load(x[row * size + i]);
        }
#pragma omp simd
        for (long i = 0; i < size; i++) y[n * size + i] = store(sum[i]);
    }
}

// Gives each row's logsumexp and the logit of its target. If `weights` is not null, the logits then become the gradient
// of weight * (cross-entropy + z_weight * logsumexp^2). Returns 1 if there was not enough memory.
int cross_entropy(long threads, long rows, long vocabulary, Value *logits, const long *targets, const float *weights,
                  float z_weight, float *logsumexps, float *target_logits) {
    threads = threads_for(rows * vocabulary, threads);
    float *memory = malloc(threads * vocabulary * sizeof(float));
    if (memory == NULL) return 1;
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        Value *x = logits + row * vocabulary;
        float *powers = memory + omp_get_thread_num() * vocabulary;
        float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
        for (long i = 0; i < vocabulary; i++) largest = MAX(largest, load(x[i]));
        double sum = 0;  // of short sums in fp32, as a long one would lose its small terms
        for (long first = 0; first < vocabulary; first += 512) {
            long stop = MIN(first + 512, vocabulary);
            float part = 0;
#pragma omp simd reduction(+ : part)
            for (long i = first; i < stop; i++) {
                powers[i] = exponential(load(x[i]) - largest);
                part += powers[i];
            }
            sum += part;
        }
        long target = targets[row];
        logsumexps[row] = largest + log(sum);
        target_logits[row] = load(x[target]);
        if (weights == NULL) continue;
        float factor = weights[row] * (1 + 2 * z_weight * logsumexps[row]) / sum;
#pragma omp simd
        for (long i = 0; i < vocabulary; i++) x[i] = store(powers[i] * factor);
        x[target] = store(powers[target] * factor - weights[row]);
    }
    free(memory);
    return 0;
}

// PyTorch would first copy x into fp32.
void add_to_sum(long threads, long count, const Value *x, float *sum) {
#pragma omp parallel for simd num_threads(threads_for(count, threads))
    for (long i = 0; i < count; i++) sum[i] += load(x[i]);
}
