// The matrix product of a decoding step, which has few rows.

#include "tile.h"

INLINE void store(
    float *restrict target, const float *dots, const float *biases, size count, float scale, size accumulate
) {
    if (accumulate) UNROLL for (size i = 0; i < count; i++) target[i] += scale * dots[i] + biases[i];
    else UNROLL for (size i = 0; i < count; i++) target[i] = scale * dots[i] + biases[i];
}

// Writes `scale * input @ weight.T + bias` to `output`, or adds it if `accumulate`. `bias` may be null.
//
// With few rows, reading the weight takes as long as the arithmetic. So this reads it once, as it is stored, and
// fetches the next columns from memory while it computes with the present ones.
void product(
    float *output, const float *input, const float *weight, const float *bias,
    size rows, size inputs, size outputs, size output_stride, float scale, size accumulate
) {
    size passes = (rows + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp parallel for
    for (size first_column = 0; first_column < outputs; first_column += TILE_COLUMNS) {
        size column_count = least(TILE_COLUMNS, outputs - first_column);
        const float *columns[TILE_COLUMNS];
        float biases[TILE_COLUMNS];
        for (int column = 0; column < TILE_COLUMNS; column++) {
            size index = first_column + least(column, column_count - 1);  // past the end, the last one is repeated
            columns[column] = weight + index * inputs;
            biases[column] = bias ? bias[index] : 0;
        }

        for (size pass = 0; pass < passes; pass++) {
            size first_row = pass * TILE_ROWS;
            size row_count = least(TILE_ROWS, rows - first_row);
            size first_ahead = pass * TILE_COLUMNS / passes;  // each pass fetches its share of the next columns
            size ahead_count = (pass + 1) * TILE_COLUMNS / passes - first_ahead;
            const float *ahead = columns[0] + (TILE_COLUMNS + first_ahead) * inputs;
            tile result;
            fill_tile(row_count, &result, input + first_row * inputs, columns, inputs, ahead, ahead_count);

            for (size row = 0; row < row_count; row++) {
                float *target = output + (first_row + row) * output_stride + first_column;
                const float *dots = result.dots[row];
                // The first call is the usual one. Its count is a constant, so it becomes a few vector instructions.
                if (column_count == TILE_COLUMNS) store(target, dots, biases, TILE_COLUMNS, scale, accumulate);
                else store(target, dots, biases, column_count, scale, accumulate);
            }
        }
    }
}
