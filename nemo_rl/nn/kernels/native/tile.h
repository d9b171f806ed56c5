// The dot products of a few rows with a few columns, which is the inner loop of `products.c` and of
// `decoding_attention.c`. A dot product's value does not depend on the rest of its tile.

#pragma once

#include "common.h"

// A tile is the dot products of this many rows with this many columns. Their sums just fit in the registers.
#define TILE_ROWS (REGISTERS == 32 ? 4 : 3)
#define TILE_COLUMNS (REGISTERS == 32 ? 6 : 4)

typedef union {
    float dots[TILE_ROWS][TILE_COLUMNS];
    vector vectors[(TILE_ROWS * TILE_COLUMNS + LANES - 1) / LANES];
} tile;
typedef int32_t lane_indices __attribute__((vector_size(sizeof(vector))));

// The sums of neighbouring lanes: those of `first`, and then those of `second`.
INLINE vector add_neighbours(vector first, vector second) {
    lane_indices even;
    UNROLL for (int lane = 0; lane < LANES; lane++) even[lane] = 2 * lane;
    return __builtin_shuffle(first, second, even) + __builtin_shuffle(first, second, even + 1);
}

// `row_count` must be a constant, so that the loops over the tile unroll. While it computes, this prefetches
// `ahead_count` times `width` floats from `ahead`.
INLINE void fill_tile_of(
    int row_count, tile *result, const float *rows, const float *const columns[TILE_COLUMNS], size width,
    const float *ahead, size ahead_count
) {
    vector sums[TILE_ROWS * TILE_COLUMNS];
    int count = row_count * TILE_COLUMNS;
    UNROLL for (int i = 0; i < count; i++) sums[i] = (vector){0};

    size whole_width = width - width % LANES;
    for (size i = 0; i < whole_width; i += LANES) {
        for (size line = 0; line < ahead_count; line++) prefetch(ahead + i * ahead_count + line * LANES);
        UNROLL for (int column = 0; column < TILE_COLUMNS; column++) {
            vector column_values = load(columns[column] + i);
            UNROLL for (int row = 0; row < row_count; row++) {
                sums[row * TILE_COLUMNS + column] += load(rows + row * width + i) * column_values;
            }
        }
    }

    // Each round halves the lanes that hold a dot product's terms, and so the number of vectors.
    UNROLL for (int terms = LANES; terms > 1; terms /= 2) {
        UNROLL for (int i = 0; i < count; i += 2) sums[i / 2] = add_neighbours(sums[i], sums[least(i + 1, count - 1)]);
        count = (count + 1) / 2;
    }
    UNROLL for (int i = 0; i < count; i++) result->vectors[i] = sums[i];
}

// The dot products of up to `TILE_ROWS` contiguous rows with the columns, all of which have `width` floats.
static void fill_tile(
    size row_count, tile *result, const float *rows, const float *const columns[TILE_COLUMNS], size width,
    const float *ahead, size ahead_count
) {
    if (row_count == 1) fill_tile_of(1, result, rows, columns, width, ahead, ahead_count);
    else if (row_count == 2) fill_tile_of(2, result, rows, columns, width, ahead, ahead_count);
    else if (row_count == 3) fill_tile_of(3, result, rows, columns, width, ahead, ahead_count);
    else fill_tile_of(TILE_ROWS, result, rows, columns, width, ahead, ahead_count);

    for (size i = width - width % LANES; i < width; i++) {
        for (size row = 0; row < row_count; row++) {
            for (int column = 0; column < TILE_COLUMNS; column++) {
                result->dots[row][column] += rows[row * width + i] * columns[column][i];
            }
        }
    }
}
