/* Stands for a vendor's library, whose functions take their sizes and a workspace. */
#include <stddef.h>

/* y = x w' + bias, for x[rows][depth] and w[columns][depth]. bias may be NULL. The depth is a multiple of 4. */
void vendor_dense(const float *x, const float *w, const float *bias, float *y, float *work, int rows, int columns,
                  int depth) {
    for (int r = 0; r < rows; r++) {
        for (int c = 0; c < columns; c++) {
            work[0] = work[1] = work[2] = work[3] = 0.0f;
            for (int k = 0; k < depth; k++) {
                work[k % 4] += x[r * depth + k] * w[c * depth + k];
            }
            y[r * columns + c] = (work[0] + work[1]) + (work[2] + work[3]) + (bias == NULL ? 0.0f : bias[c]);
        }
    }
}
