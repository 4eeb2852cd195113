// The building blocks of products in bf16: packing operands, and multiplying a square of 32 by 32 results.
//
// The instructions multiply pairs of bf16 values that are neighbours along k, and add them up in fp32. So a pair is the
// unit here, and a tile is 16 by 16 pairs. A "line" is a row of the left operand or a column of the right one. A panel
// holds 32 lines: two tiles for the first 32 values of k, then two for the next, and so on, padded with zeros.
#pragma once

#include <immintrin.h>

#include "common.h"

#define SIDE 32  // of a square of results, and of the lines and depth that two tiles hold

typedef struct {
    __m512i rows[16];
} Tile;

// A tile of the left operand has a row for each line. One of the right operand has a column for each.
typedef enum { LEFT, RIGHT } Hand;

INLINE long tiles_in_panel(long depth) { return 2 * divide_up(depth, SIDE); }

INLINE __mmask32 first_bits(long count) { return count >= 32 ? ~0u : (1u << MAX(count, 0)) - 1; }

INLINE __m512i to_bf16(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }

INLINE __m512 to_fp32(__m256i x) { return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16); }

// Up to 32 contiguous values, as bf16. Memory outside the mask is not read.
INLINE __m512i load_values(const char *from, long value_size, __mmask32 mask) {
    if (value_size == 2) return _mm512_maskz_loadu_epi16(mask, from);
    return to_bf16(_mm512_maskz_loadu_ps(mask, from), _mm512_maskz_loadu_ps(mask >> 16, from + 64));
}

// x is [lines, depth], with at most 32 lines.
void pack_panel(Hand hand, long lines, long depth, Operand x, Tile *panel);

// Memory that will be needed soon. It is asked for a few cache lines at a time, between the instructions of a product.
// Asked for all at once, it would stall them.
typedef struct {
    const char *run;                 // the contiguous run of bytes that is being fetched
    long offset, run_bytes, stride;  // the place within it, its length, and the distance to the next
    long runs_left, lines_a_turn;
} Prefetch;

INLINE void prefetch_some(Prefetch *p) {
    for (long line = 0; line < p->lines_a_turn && p->runs_left > 0; line++) {
        _mm_prefetch(p->run + p->offset, _MM_HINT_T1);
        p->offset += 64;
        if (p->offset >= p->run_bytes) {
            p->offset = 0;
            p->run += p->stride;
            p->runs_left--;
        }
    }
}

// What a product fetches while it runs: the next part of each matrix.
typedef struct {
    Prefetch a, b, c;
} Ahead;

INLINE void take_turn(Ahead *ahead) {
    if (ahead == NULL) return;
    prefetch_some(&ahead->a);
    prefetch_some(&ahead->b);
    prefetch_some(&ahead->c);
}

#ifdef __AMX_BF16__

// A thread calls these two around its products. Other libraries give the tile registers shapes of their own.
INLINE void claim_tiles(void) {
    static const struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

INLINE void release_tiles(void) { _tile_release(); }

// sums [32, 32], whose rows lie `stride` apart, becomes the product of two panels. With `add`, that is added to it.
INLINE void multiply_panels(long depth, const Tile *left, const Tile *right, float *sums, long stride, long add,
                            Ahead *ahead) {
    __asm__ volatile("" ::: "memory");  // gcc does not know that loading a tile reads memory
    float *lower = sums + 16 * stride;
    long bytes = stride * sizeof(float);
    if (add) {
        _tile_loadd(0, sums, bytes);
        _tile_loadd(1, sums + 16, bytes);
        _tile_loadd(2, lower, bytes);
        _tile_loadd(3, lower + 16, bytes);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (long t = 0; t < tiles_in_panel(depth); t += 2) {
        _tile_loadd(4, left + t, 64);
        _tile_stream_loadd(6, right + t, 64);  // past the L1 cache, which the left panel should keep
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, right + t + 1, 64);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, left + t + 1, 64);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        take_turn(ahead);
    }
    _tile_stored(0, sums, bytes);
    _tile_stored(1, sums + 16, bytes);
    _tile_stored(2, lower, bytes);
    _tile_stored(3, lower + 16, bytes);
}

#else  // the same with AVX-512's vectors, eight rows at a time

INLINE void claim_tiles(void) {}
INLINE void release_tiles(void) {}

INLINE void multiply_panels(long depth, const Tile *left, const Tile *right, float *sums, long stride, long add,
                            Ahead *ahead) {
    typedef int32_t Pair __attribute__((may_alias));
    for (int first = 0; first < SIDE; first += 8) {
        __m512 totals[8][2];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            float *row = sums + (first + i) * stride;
            totals[i][0] = add ? _mm512_loadu_ps(row) : _mm512_setzero_ps();
            totals[i][1] = add ? _mm512_loadu_ps(row + 16) : _mm512_setzero_ps();
        }
        for (long t = 0; t < tiles_in_panel(depth); t += 2) {
            const Pair *pairs = (const Pair *)&left[t + first / 16].rows[first % 16];  // [8, 16]
            if (first == 0) take_turn(ahead);
            for (int step = 0; step < 16; step++) {
#pragma GCC unroll 8
                for (int i = 0; i < 8; i++) {
                    __m512bh factor = (__m512bh)_mm512_set1_epi32(pairs[16 * i + step]);
                    totals[i][0] = _mm512_dpbf16_ps(totals[i][0], factor, (__m512bh)right[t].rows[step]);
                    totals[i][1] = _mm512_dpbf16_ps(totals[i][1], factor, (__m512bh)right[t + 1].rows[step]);
                }
            }
        }
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            float *row = sums + (first + i) * stride;
            _mm512_storeu_ps(row, totals[i][0]);
            _mm512_storeu_ps(row + 16, totals[i][1]);
        }
    }
}

#endif
