/* Stands for the driver of an array of 8 by 16 multipliers, which takes four steps of the depth at a time. */
#include <stdint.h>

void npu_multiply(const int8_t *x, const int8_t *w, int32_t *sums, int depth) {
    for (int r = 0; r < 8; r++) {
        for (int c = 0; c < 16; c++) {
            int32_t sum = 0;
            for (int k = 0; k < depth; k++) {
                sum += x[r * depth + k] * w[k * 16 + c];
            }
            sums[r * 16 + c] = sum;
        }
    }
}
