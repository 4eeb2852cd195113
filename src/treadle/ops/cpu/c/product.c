// Dividing matrix products among threads. c [m, n] = a [m, k] b [k, n], or c += a b if `add` is set.
// The build for bf16 takes each operand in either dtype, and rounds those in fp32 as it reads them.

#include "common.h"

// A thread's part is a whole number of these.
#ifdef BF16
#define ROW_MULTIPLE 32
#define COLUMN_MULTIPLE 32
#else
#define ROW_MULTIPLE 6
#define COLUMN_MULTIPLE (LANES * LANES / 4)
#endif

#if defined(BF16_PRODUCTS) || !defined(BF16)

INLINE Matrix floats(Operand x) { return (Matrix){(float *)x.data, x.row_stride, x.column_stride}; }

static void multiply(long m, long n, long k, Operand a, Operand b, Operand c, long add) {
    if (m <= 0 || n <= 0) return;
    if (k == 0) {
        for (long i = 0; i < m && !add; i++) memset(at(c, i, 0).data, 0, n * c.value_size);
        return;
    }
#ifdef BF16
    multiply_bf16(m, n, k, a, b, c, add);
#else
    multiply_fp32(m, n, k, floats(a), floats(b), floats(c), add);
#endif
}

// Each thread takes a part of c, as nearly square as can be.
void product(long threads, long m, long n, long k, Operand a, Operand b, Operand c, long add) {
    threads = threads_for(m * n * k / 32, threads);
    long down = 1;
    for (long parts = 2; parts <= threads; parts++) {
        if (threads % parts == 0 && m / parts + n * parts / threads < m / down + n * down / threads) down = parts;
    }
    long height = round_up(divide_up(m, down), ROW_MULTIPLE);
    long width = round_up(divide_up(n, threads / down), COLUMN_MULTIPLE);
#pragma omp parallel for num_threads(threads)
    for (long part = 0; part < threads; part++) {
        long i = part % down * height, j = part / down * width;
        multiply(MIN(height, m - i), MIN(width, n - j), k, at(a, i, 0), at(b, 0, j), at(c, i, j), add);
    }
}

// Group g is rows [edges[g], edges[g + 1]) of a and of c, and has its own matrix in the stack b.
void grouped_product(long threads, long groups, const long *edges, long n, long k, Operand a, Operand b,
                     long stack_stride, Operand c, long add) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long g = 0; g < groups; g++) {
        Operand own = b;
        own.data += g * stack_stride * b.value_size;
        multiply(edges[g + 1] - edges[g], n, k, at(a, edges[g], 0), own, at(c, edges[g], 0), add);
    }
}

// Group g is columns [edges[g], edges[g + 1]) of a and those rows of b. The results lie one below the other in c.
void product_by_group(long threads, long groups, const long *edges, long m, long n, Operand a, Operand b, Operand c) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long g = 0; g < groups; g++) {
        multiply(m, n, edges[g + 1] - edges[g], at(a, 0, edges[g]), at(b, edges[g], 0), at(c, g * m, 0), 0);
    }
}

#endif
