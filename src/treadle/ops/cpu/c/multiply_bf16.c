// Matrix products in bf16, with AMX or AVX-512 BF16. Sums stay in fp32 until they are complete.
//
// A block of b is packed into panels, which stay in the L2 cache. A panel of a, which stays in the L1 cache, then meets
// each of them in turn. Operands are read only where they have values, and any shape runs the same code.

#include "common.h"

#ifdef BF16_PRODUCTS

#include "tiles.h"

#define BLOCK_DEPTH 640
#define BLOCK_COLUMNS 384
#define BLOCK_ROWS 512

#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use AMX only after it has asked. Returns 0 if it may.
int request_amx(void) {
    const long request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data);
}
#endif

INLINE void transpose_tile(Tile *tile) {
    __m512i *r = tile->rows, t[16];
#pragma GCC unroll 8
    for (int i = 0; i < 16; i += 2) {
        t[i] = _mm512_unpacklo_epi32(r[i], r[i + 1]);
        t[i + 1] = _mm512_unpackhi_epi32(r[i], r[i + 1]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 16; i += 4) {
        r[i] = _mm512_unpacklo_epi64(t[i], t[i + 2]);
        r[i + 1] = _mm512_unpackhi_epi64(t[i], t[i + 2]);
        r[i + 2] = _mm512_unpacklo_epi64(t[i + 1], t[i + 3]);
        r[i + 3] = _mm512_unpackhi_epi64(t[i + 1], t[i + 3]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        __m512i even_top = _mm512_shuffle_i32x4(r[i], r[i + 4], 0x88);
        __m512i odd_top = _mm512_shuffle_i32x4(r[i], r[i + 4], 0xdd);
        __m512i even_bottom = _mm512_shuffle_i32x4(r[i + 8], r[i + 12], 0x88);
        __m512i odd_bottom = _mm512_shuffle_i32x4(r[i + 8], r[i + 12], 0xdd);
        r[i] = _mm512_shuffle_i32x4(even_top, even_bottom, 0x88);
        r[i + 4] = _mm512_shuffle_i32x4(odd_top, odd_bottom, 0x88);
        r[i + 8] = _mm512_shuffle_i32x4(even_top, even_bottom, 0xdd);
        r[i + 12] = _mm512_shuffle_i32x4(odd_top, odd_bottom, 0xdd);
    }
}

// From contiguous lines, whose pairs are neighbours already. This gives the two tiles of a left operand.
INLINE void read_lines(long lines, long depth, Operand x, Tile *tiles) {
    __m512i *rows = (__m512i *)tiles;
    __mmask32 mask = first_bits(depth);
    for (long line = 0; line < lines; line++) rows[line] = load_values(at(x, line, 0).data, x.value_size, mask);
    for (long line = lines; line < SIDE; line++) rows[line] = _mm512_setzero_si512();
}

// From lines that lie side by side, so that two steps of k must be interleaved. This gives those of a right operand.
INLINE void read_steps(long lines, long depth, Operand x, Tile *tiles) {
    const __m512i first_half = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
    const __m512i second_half = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
    __mmask32 mask = first_bits(lines);
    for (long step = 0; step < SIDE; step += 2) {
        __m512i even = load_values(at(x, 0, step).data, x.value_size, step < depth ? mask : 0);
        __m512i odd = load_values(at(x, 0, step + 1).data, x.value_size, step + 1 < depth ? mask : 0);
        __m512i low = _mm512_unpacklo_epi16(even, odd), high = _mm512_unpackhi_epi16(even, odd);
        tiles[0].rows[step / 2] = _mm512_permutex2var_epi64(low, first_half, high);
        tiles[1].rows[step / 2] = _mm512_permutex2var_epi64(low, second_half, high);
    }
}

INLINE void pack_square(Hand hand, long lines, long depth, Operand x, Tile *tiles) {
    Hand read = x.column_stride == 1 ? LEFT : RIGHT;
    if (read == LEFT) {
        read_lines(lines, depth, x, tiles);
    } else {
        read_steps(lines, depth, x, tiles);
    }
    if (read != hand) {
        transpose_tile(tiles);
        transpose_tile(tiles + 1);
    }
}

void pack_panel(Hand hand, long lines, long depth, Operand x, Tile *panel) {
    for (long step = 0; step < depth; step += SIDE) {
        pack_square(hand, lines, depth - step, at(x, 0, step), panel + tiles_in_panel(step));
    }
}

// To fetch x [rows, columns] within this many turns.
INLINE Prefetch prefetch_of(long rows, long columns, Operand x, long turns) {
    if (rows <= 0 || columns <= 0) return (Prefetch){0};
    long by_rows = x.column_stride == 1;
    long runs = by_rows ? rows : columns, run_bytes = (by_rows ? columns : rows) * x.value_size;
    long stride = (by_rows ? x.row_stride : x.column_stride) * x.value_size;
    return (Prefetch){x.data, 0, run_bytes, stride, runs, divide_up(runs * divide_up(run_bytes, 64), turns)};
}

// Any number of lines, as one panel after another. It reads them in the order of their memory.
static void pack_block(Hand hand, long lines, long depth, Operand x, Tile *panels) {
    long across = divide_up(lines, SIDE), deep = divide_up(depth, SIDE);
    for (long square = 0; square < across * deep; square++) {
        long panel = x.column_stride == 1 ? square / deep : square % across;
        long step = (x.column_stride == 1 ? square % deep : square / across) * SIDE;
        Tile *to = panels + panel * tiles_in_panel(depth) + tiles_in_panel(step);
        pack_square(hand, MIN(SIDE, lines - panel * SIDE), depth - step, at(x, panel * SIDE, step), to);
    }
}

INLINE void write_square(long rows, long columns, const float *sums, Operand c, long add) {
    __mmask32 mask = first_bits(columns);
    for (long i = 0; i < rows; i++) {
        char *row = at(c, i, 0).data;
        __m512 low = _mm512_load_ps(sums + i * SIDE), high = _mm512_load_ps(sums + i * SIDE + 16);
        if (c.value_size == 4) {
            if (add) {
                low += _mm512_maskz_loadu_ps(mask, row);
                high += _mm512_maskz_loadu_ps(mask >> 16, row + 64);
            }
            _mm512_mask_storeu_ps(row, mask, low);
            _mm512_mask_storeu_ps(row + 64, mask >> 16, high);
        } else {
            if (add) {
                low += to_fp32(_mm256_maskz_loadu_epi16(mask, row));
                high += to_fp32(_mm256_maskz_loadu_epi16(mask >> 16, row + 32));
            }
            _mm512_mask_storeu_epi16(row, mask, to_bf16(low, high));
        }
    }
}

typedef struct {
    Tile left[2 * BLOCK_DEPTH / SIDE];
    Tile right[BLOCK_COLUMNS / SIDE * 2 * BLOCK_DEPTH / SIDE];
    float sums[BLOCK_ROWS * BLOCK_COLUMNS];  // square after square
} Scratch;

static __thread Scratch thread_scratch;

// As large as can be without passing `most`, and nearly equal.
INLINE long block_size(long total, long most) { return round_up(divide_up(total, divide_up(total, most)), SIDE); }

// `next_columns` of b follow these `n`, and are fetched meanwhile.
static void multiply_block(long m, long n, long k, Operand a, Operand b, Operand c, long add, long next_columns) {
    Scratch *scratch = &thread_scratch;
    long block_depth = block_size(k, BLOCK_DEPTH);
    for (long step = 0; step < k; step += block_depth) {
        long depth = MIN(block_depth, k - step), depth_left = k - step - depth, is_last = depth_left == 0;
        long turns = divide_up(n, SIDE) * divide_up(depth, SIDE);  // for each panel of a
        long all_turns = turns * divide_up(m, SIDE);
        float *sums = scratch->sums;
        pack_block(RIGHT, n, depth, transposed(at(b, step, 0)), scratch->right);
        Ahead ahead = {0};
        if (is_last) {
            ahead.b = prefetch_of(MIN(block_depth, k), next_columns, at(b, 0, n), all_turns);
        } else {
            ahead.b = prefetch_of(MIN(block_depth, depth_left), n, at(b, step + depth, 0), all_turns);
        }
        for (long i = 0; i < m; i += SIDE) {
            long next_rows = MIN(SIDE, m - i - SIDE);
            pack_panel(LEFT, MIN(SIDE, m - i), depth, at(a, i, step), scratch->left);
            ahead.a = prefetch_of(next_rows, depth, at(a, i + SIDE, step), turns);
            if (is_last) ahead.c = prefetch_of(next_rows, n, at(c, i + SIDE, 0), turns);
            for (long j = 0; j < n; j += SIDE) {
                Tile *right = scratch->right + j / SIDE * tiles_in_panel(depth);
                multiply_panels(depth, scratch->left, right, sums, SIDE, step > 0, &ahead);
                if (is_last) write_square(MIN(SIDE, m - i), n - j, sums, at(c, i, j), add);
                if (depth < k) sums += SIDE * SIDE;  // they are needed again for the next block of k
            }
        }
    }
}

void multiply_bf16(long m, long n, long k, Operand a, Operand b, Operand c, long add) {
    long height = k <= BLOCK_DEPTH ? m : block_size(m, BLOCK_ROWS);
    long width = block_size(n, BLOCK_COLUMNS);
    claim_tiles();
    for (long j = 0; j < n; j += width) {
        long next_columns = MIN(width, n - j - width);
        for (long i = 0; i < m; i += height) {
            long rows = MIN(height, m - i), columns = MIN(width, n - j);
            multiply_block(rows, columns, k, at(a, i, 0), at(b, 0, j), at(c, i, j), add, next_columns);
        }
    }
    release_tiles();
}

#endif
