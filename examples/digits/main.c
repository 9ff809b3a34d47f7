/* Recognises a digit drawn in ASCII, in each file named on the command line or else on standard input.
 * Spaces and dots are paper, and every other visible character is ink. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "digits.h"

#define SIDE 16       /* the model's image is SIDE pixels square */
#define BOX 12        /* and it was trained on centred digits whose longer side spans BOX pixels */
#define CELL_HEIGHT 2 /* a character is about twice as high as it is wide */
#define SAMPLES 4     /* points looked at per pixel, along each axis */
#define TAB_STOP 8
#define MAX_ROWS 128
#define MAX_COLUMNS 256

typedef struct {
    unsigned char ink[MAX_ROWS][MAX_COLUMNS];
    int top, bottom, left, right; /* the ink's bounding box; bottom and right are exclusive */
} Drawing;

static void add_ink(Drawing *drawing, int row, int column) {
    drawing->ink[row][column] = 1;
    if (row < drawing->top) drawing->top = row;
    if (row >= drawing->bottom) drawing->bottom = row + 1;
    if (column < drawing->left) drawing->left = column;
    if (column >= drawing->right) drawing->right = column + 1;
}

/* Returns what is wrong with the file, or NULL. */
static const char *read_drawing(FILE *file, Drawing *drawing) {
    int row = 0, column = 0, c;
    memset(drawing, 0, sizeof *drawing);
    drawing->top = MAX_ROWS;
    drawing->left = MAX_COLUMNS;
    while ((c = getc(file)) != EOF) {
        if (c == 0 || c > '~') return "the drawing is not plain ASCII";
        if (row >= MAX_ROWS || column >= MAX_COLUMNS) return "the drawing is too large";
        if (c == '\n') {
            row++;
            column = 0;
        } else if (c == '\t') {
            column += TAB_STOP - column % TAB_STOP;
        } else {
            if (c > ' ' && c != '.') add_ink(drawing, row, column);
            column++;
        }
    }
    if (ferror(file)) return "it cannot be read";
    return drawing->bottom == 0 ? "the drawing is empty" : NULL;
}

static int ink_at(const Drawing *drawing, float row, float column) {
    if (row < 0 || row >= MAX_ROWS || column < 0 || column >= MAX_COLUMNS) return 0;
    return drawing->ink[(int)row][(int)column];
}

/* Centres and scales the drawing. Each pixel becomes the share of it that ink covers. */
static void rasterise(const Drawing *drawing, float image[SIDE * SIDE]) {
    const int width = drawing->right - drawing->left;
    const int height = (drawing->bottom - drawing->top) * CELL_HEIGHT;
    const float columns_per_sample = (float)(width > height ? width : height) / (BOX * SAMPLES);
    const float middle = (SIDE * SAMPLES - 1) / 2.0f;
    memset(image, 0, SIDE * SIDE * sizeof *image);
    for (int y = 0; y < SIDE * SAMPLES; y++) {
        for (int x = 0; x < SIDE * SAMPLES; x++) {
            const float row = (drawing->top + drawing->bottom) / 2.0f + (y - middle) * columns_per_sample / CELL_HEIGHT;
            const float column = (drawing->left + drawing->right) / 2.0f + (x - middle) * columns_per_sample;
            image[y / SAMPLES * SIDE + x / SAMPLES] += (float)ink_at(drawing, row, column) / (SAMPLES * SAMPLES);
        }
    }
}

/* C99 has no alignment specifier, so the arena is the aligned part of a slightly larger array. */
static void *arena(void) {
    static float memory[(DIGITS_ARENA_SIZE + DIGITS_ARENA_ALIGN) / sizeof(float) + 1];
    return (char *)memory + -(uintptr_t)memory % DIGITS_ARENA_ALIGN;
}

/* Prints the likeliest digit. Returns 0 on success. */
static int recognise(const char *name, FILE *file) {
    static Drawing drawing;
    float image[DIGITS_INPUT_0_MAX_COUNT], probabilities[DIGITS_OUTPUT_0_MAX_COUNT];

    const char *problem = read_drawing(file, &drawing);
    if (problem) {
        fprintf(stderr, "%s: %s\n", name, problem);
        return 1;
    }
    rasterise(&drawing, image);

    const int status = digits_run(arena(), image, probabilities);
    if (status != DIGITS_OK) {
        fprintf(stderr, "%s: the model returned error %d\n", name, status);
        return 1;
    }

    int best = 0;
    for (int digit = 1; digit < DIGITS_OUTPUT_0_MAX_COUNT; digit++) {
        if (probabilities[digit] > probabilities[best]) best = digit;
    }
    printf("%s: %d (%.1f%%)\n", name, best, 100.0 * probabilities[best]);
    return 0;
}

int main(int argc, char **argv) {
    int failed = 0;
    if (argc < 2) return recognise("stdin", stdin);
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "r");
        if (!file) {
            perror(argv[i]);
            failed = 1;
            continue;
        }
        failed |= recognise(argv[i], file);
        fclose(file);
    }
    return failed;
}
