// What the kernels share. They are compiled once for fp32 values and once, with -DBF16, for bf16 values.
// Arithmetic is always in fp32. No result depends on the number of threads.
#pragma once

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef union {
    float real;
    uint32_t bits;
} Word;

#ifdef BF16
typedef uint16_t Value;

INLINE float load(Value x) { return (Word){.bits = (uint32_t)x << 16}.real; }

INLINE Value store(float x) {
    uint32_t bits = (Word){.real = x}.bits;
    uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return x == x ? nearest_even : 0x7fc0;  // rounding could turn a NaN into a number
}
#else
typedef float Value;

INLINE float load(Value x) { return x; }
INLINE Value store(float x) { return x; }
#endif

INLINE long divide_up(long n, long size) { return (n + size - 1) / size; }
INLINE long round_up(long n, long size) { return divide_up(n, size) * size; }

// Waking other threads costs more than a pass over a small tensor.
INLINE long threads_for(long values, long threads) { return values < 32768 ? 1 : threads; }

// Unlike libm's, this can be vectorized. It is right to about one unit in the last place, and keeps a NaN.
// Results below 1e-26 are 0, so that no later product meets a denormal number, which is slow.
INLINE float exponential(float x) {
    const float rounder = 12582912.0f + 127;  // adding it leaves an integer, with an exponent's bias, in the last bits
    float clamped = x > 88.0f ? 88.0f : x;
    Word shifted = {.real = clamped * 1.44269504089f + rounder};
    float n = shifted.real - rounder;
    float r = clamped - n * 0.693359375f + n * 2.12194440e-4f;  // x - n log 2, with log 2 in two parts
    float series = 1.0f / 5040;
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    float result = series * (Word){.bits = shifted.bits << 23}.real;
    return x < -60.0f ? 0.0f : result;
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE float dot(const Value *a, const Value *b, long n) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long i = 0; i < n; i++) sum += load(a[i]) * load(b[i]);
    return sum;
}

// Floats in a vector register.
#ifndef LANES
#error "Compile with -DLANES=8 for AVX2 or -DLANES=16 for AVX-512."
#endif

typedef struct {
    float *data;
    long row_stride, column_stride;
} Matrix;

// In product.c, for operands that are already in the cache.
void multiply_in_cache(long m, long n, long k, Matrix a, Matrix b, Matrix c, long add);
void transpose(long rows, long columns, const float *from, long from_stride, float *to, long to_stride);
