// What the kernels share. They are compiled once for fp32 values and once, with -DBF16, for bf16 values.
// Sums are always in fp32. No result depends on the number of threads.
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

#if defined(BF16) && defined(__AVX512BF16__)
#define BF16_PRODUCTS  // without the instructions for them, bf16 values are multiplied in fp32
#endif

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

// A matrix as Python hands it over. Either its rows or its columns are contiguous.
typedef struct {
    char *data;
    long row_stride, column_stride;  // in values
    long value_size;                 // 4 for fp32, 2 for bf16
} Operand;

INLINE Operand at(Operand x, long row, long column) {
    x.data += (row * x.row_stride + column * x.column_stride) * x.value_size;
    return x;
}

INLINE Operand transposed(Operand x) { return (Operand){x.data, x.column_stride, x.row_stride, x.value_size}; }

// c [m, n] = a [m, k] b [k, n], or c += a b if `add` is set, on the calling thread. The rows of c are contiguous.
void multiply_fp32(long m, long n, long k, Matrix a, Matrix b, Matrix c, long add);
void multiply_bf16(long m, long n, long k, Operand a, Operand b, Operand c, long add);

// In multiply_fp32.c, for operands that are already in the cache.
void multiply_in_cache(long m, long n, long k, Matrix a, Matrix b, Matrix c, long add);
void transpose(long rows, long columns, const float *from, long from_stride, float *to, long to_stride);
