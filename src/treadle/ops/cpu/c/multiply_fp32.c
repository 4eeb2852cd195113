// Matrix products in fp32: c [m, n] = a [m, k] b [k, n], or c += a b if `add` is set.
// The rows of c are contiguous. Either the rows or the columns of a and of b are.
//
// A block of b is copied into panels, which stay in the L2 cache. A strip of a, which stays in the L1 cache, then meets
// each panel in turn, and the sums of that tile of c stay in registers.

#include <immintrin.h>

#include "common.h"

#define TILE_ROWS 6
#define TILE_VECTORS (LANES / 4)  // 12 of AVX2's 16 registers hold sums, or 24 of AVX-512's 32
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define BLOCK_DEPTH 256
#define BLOCK_COLUMNS 256
#define BLOCK_ROWS (8 * TILE_ROWS)

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Matrix from(Matrix x, long row, long column) {
    x.data += row * x.row_stride + column * x.column_stride;
    return x;
}

// `rows` and `vectors` are constants wherever this is inlined, so that the loops over them unroll.
INLINE void fixed_tile(int rows, int vectors, long k, Matrix a, Matrix b, Matrix c, long add) {
    Vector sums[TILE_ROWS][TILE_VECTORS];
    for (int i = 0; i < rows; i++) {
        for (int j = 0; j < vectors; j++) {
            sums[i][j] = (Vector){0};
            __builtin_prefetch(c.data + i * c.row_stride + j * LANES, 1);
        }
    }
    for (const float *end = b.data + k * b.row_stride; b.data != end;) {
        for (int i = 0; i < rows; i++) {
            float factor = a.data[i * a.row_stride];
            for (int j = 0; j < vectors; j++) sums[i][j] += factor * ((Vector *)b.data)[j];
        }
        a.data += a.column_stride;
        b.data += b.row_stride;
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
        Vector *row = (Vector *)(c.data + i * c.row_stride);
        for (int j = 0; j < vectors; j++) {
            if (add) sums[i][j] += row[j];
            row[j] = sums[i][j];
        }
    }
}

// Nearly all the time is spent here. As a function of its own it has all the registers to itself.
static __attribute__((noinline)) void whole_tile(long k, const Matrix *a, const Matrix *b, const Matrix *c, long add) {
    fixed_tile(TILE_ROWS, TILE_VECTORS, k, *a, *b, *c, add);
}

INLINE void tile_of_width(long rows, int vectors, long k, Matrix a, Matrix b, Matrix c, long add) {
    if (rows == TILE_ROWS) {
        fixed_tile(TILE_ROWS, vectors, k, a, b, c, add);
    } else if (rows >= 4) {
        fixed_tile(4, vectors, k, a, b, c, add);
    } else if (rows >= 2) {
        fixed_tile(2, vectors, k, a, b, c, add);
    }
    if (rows % 2) fixed_tile(1, vectors, k, from(a, rows - 1, 0), b, from(c, rows - 1, 0), add);
}

// At most TILE_ROWS by TILE_COLUMNS. The rows of b are contiguous, and padded to whole vectors.
static void partial_tile(long rows, long columns, long k, Matrix a, Matrix b, Matrix c, long add) {
    if (columns == TILE_COLUMNS) {
        tile_of_width(rows, TILE_VECTORS, k, a, b, c, add);
        return;
    }
    long done = 0;
    if (TILE_VECTORS > 2 && columns >= 2 * LANES) {
        tile_of_width(rows, 2, k, a, b, c, add);
        done = 2 * LANES;
    }
    for (; done < columns; done += LANES) {  // through a buffer, as a whole vector may pass the end of c
        float sums[TILE_ROWS][LANES];
        tile_of_width(rows, 1, k, a, from(b, 0, done), (Matrix){sums[0], LANES, 1}, 0);
        for (long i = 0; i < rows; i++) {
            float *row = from(c, i, done).data;
            for (long j = 0; j < MIN(LANES, columns - done); j++) row[j] = add ? row[j] + sums[i][j] : sums[i][j];
        }
    }
}

INLINE void tile(long rows, long columns, long k, Matrix a, Matrix b, Matrix c, long add) {
    if (rows == TILE_ROWS && columns == TILE_COLUMNS) {
        whole_tile(k, &a, &b, &c, add);
    } else {
        partial_tile(rows, columns, k, a, b, c, add);
    }
}

// The rows of b are contiguous, and padded to whole vectors.
void multiply_in_cache(long m, long n, long k, Matrix a, Matrix b, Matrix c, long add) {
    for (long j = 0; j < n; j += TILE_COLUMNS) {
        for (long i = 0; i < m; i += TILE_ROWS) {
            long rows = MIN(TILE_ROWS, m - i), columns = MIN(TILE_COLUMNS, n - j);
            tile(rows, columns, k, from(a, i, 0), from(b, 0, j), from(c, i, j), add);
        }
    }
}

INLINE void transpose_8_by_4(const float *from, long from_stride, float *to, long to_stride) {
    __m256 rows[4];  // rows i and i + 4 side by side
    for (int i = 0; i < 4; i++) {
        __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * from_stride));
        rows[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * from_stride), 1);
    }
    __m256 low_01 = _mm256_unpacklo_ps(rows[0], rows[1]), high_01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    __m256 low_23 = _mm256_unpacklo_ps(rows[2], rows[3]), high_23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(to, _mm256_shuffle_ps(low_01, low_23, 0x44));
    _mm256_storeu_ps(to + to_stride, _mm256_shuffle_ps(low_01, low_23, 0xee));
    _mm256_storeu_ps(to + 2 * to_stride, _mm256_shuffle_ps(high_01, high_23, 0x44));
    _mm256_storeu_ps(to + 3 * to_stride, _mm256_shuffle_ps(high_01, high_23, 0xee));
}

void transpose(long rows, long columns, const float *from, long from_stride, float *to, long to_stride) {
    long whole_rows = rows - rows % 8, whole_columns = columns - columns % 4;
    for (long i = 0; i < whole_rows; i += 8) {
        for (long j = 0; j < whole_columns; j += 4) {
            __builtin_prefetch(from + (i + 8 + j / 4 % 4 * 2) * from_stride + j);
            __builtin_prefetch(from + (i + 9 + j / 4 % 4 * 2) * from_stride + j);
            transpose_8_by_4(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
        }
    }
    for (long i = 0; i < rows; i++) {
        long first = i < whole_rows ? whole_columns : 0;
        for (long j = first; j < columns; j++) to[j * to_stride + i] = from[i * from_stride + j];
    }
}

// b [k, n] becomes panels of [k, TILE_COLUMNS]. The last is padded with zeros.
static void copy_panels(long k, long n, Matrix b, float *panels) {
    long whole = n - n % TILE_COLUMNS;
    if (whole < n) memset(panels + whole * k, 0, k * TILE_COLUMNS * sizeof(float));
    if (b.column_stride != 1) {
        for (long j = 0; j < n; j += TILE_COLUMNS) {
            transpose(MIN(TILE_COLUMNS, n - j), k, from(b, 0, j).data, b.column_stride, panels + j * k, TILE_COLUMNS);
        }
        return;
    }
    // Some rows at a time: panels lie a power of two apart, so single rows of them would evict each other.
    for (long first = 0; first < k; first += 8) {
        for (long j = 0; j < n; j += TILE_COLUMNS) {
            for (long step = first; step < MIN(first + 8, k); step++) {
                float *to = panels + j * k + step * TILE_COLUMNS;
                Vector *row = (Vector *)from(b, step, j).data;
                __builtin_prefetch(from(b, step + 8, j).data);
                if (j == whole) {
                    memcpy(to, row, (n - whole) * sizeof(float));
                } else {
                    for (int v = 0; v < TILE_VECTORS; v++) ((Vector *)to)[v] = row[v];
                }
            }
        }
    }
}

// a [m, k], whose columns are contiguous, becomes strips of [k, TILE_ROWS].
static void copy_strips(long m, long k, Matrix a, float *strips) {
    long whole = m - m % TILE_ROWS;
    for (long step = 0; step < k; step++) {
        const float *column = from(a, 0, step).data;
        for (long i = 0; i < BLOCK_ROWS; i += 16) __builtin_prefetch(from(a, i, step + 12).data);
        for (long i = 0; i < whole; i += TILE_ROWS) {
            memcpy(strips + i * k + step * TILE_ROWS, column + i, TILE_ROWS * sizeof(float));
        }
        for (long i = whole; i < m; i++) strips[whole * k + step * TILE_ROWS + i - whole] = column[i];
    }
}

static void multiply_by_panels(long m, long n, long k, Matrix a, float *panels, Matrix c, long add) {
    float strips[BLOCK_ROWS * BLOCK_DEPTH] __attribute__((aligned(64)));
    for (long i = 0; i < m; i += TILE_ROWS) {
        Matrix strip = from(a, i, 0);
        if (a.column_stride != 1) {
            if (i % BLOCK_ROWS == 0) copy_strips(MIN(BLOCK_ROWS, m - i), k, strip, strips);
            strip = (Matrix){strips + i % BLOCK_ROWS * k, 1, TILE_ROWS};
        }
        for (long j = 0; j < n; j += TILE_COLUMNS) {
            if (a.column_stride == 1) {  // a part of the next strip with each tile
                for (long step = j; step < MIN(j + TILE_COLUMNS, k); step += 16) {
                    for (int r = 0; r < TILE_ROWS; r++) __builtin_prefetch(from(strip, TILE_ROWS + r, step).data);
                }
            }
            Matrix panel = {panels + j * k, TILE_COLUMNS, 1};
            tile(MIN(TILE_ROWS, m - i), MIN(TILE_COLUMNS, n - j), k, strip, panel, from(c, i, j), add);
        }
    }
}

void multiply_fp32(long m, long n, long k, Matrix a, Matrix b, Matrix c, long add) {
    float panels[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
    long depth = round_up(divide_up(k, divide_up(k, BLOCK_DEPTH)), 16);  // blocks of nearly equal size
    long width = round_up(divide_up(n, divide_up(n, BLOCK_COLUMNS)), TILE_COLUMNS);
    for (long j = 0; j < n; j += width) {
        for (long step = 0; step < k; step += depth) {
            long columns = MIN(width, n - j), steps = MIN(depth, k - step);
            copy_panels(steps, columns, from(b, step, j), panels);
            multiply_by_panels(m, columns, steps, from(a, 0, step), panels, from(c, 0, j), add || step > 0);
        }
    }
}
