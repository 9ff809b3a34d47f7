/* Recognises three drawings with two models, which take turns in one arena. Returns 0 if every answer is right. */
#include <stdio.h>

#include "board.h"
#include "digits_f32.h"
#include "digits_int8.h"

#define SIDE 16   /* the models' image is SIDE pixels square */
#define MARGIN 2  /* and they were trained with this much paper around the digit */
#define BOX (SIDE - 2 * MARGIN)
#define DRAWINGS 3

/* The drawings stand side by side. */
static const int digits[DRAWINGS] = {2, 4, 7};
static const char *const sheet[BOX][DRAWINGS] = {
    {"....#####...", ".......##...", "..########.."},
    {"...#######..", "......###...", "..########.."},
    {"..##....##..", ".....####...", "........##.."},
    {"........##..", "....##.##...", ".......##..."},
    {"........##..", "...##..##...", ".......##..."},
    {".......##...", "..##...##...", "......##...."},
    {"......##....", "..########..", "......##...."},
    {".....##.....", "..########..", ".....##....."},
    {"....##......", ".......##...", ".....##....."},
    {"...##.......", ".......##...", "....##......"},
    {"..########..", ".......##...", "....##......"},
    {"..########..", ".......##...", "....##......"},
};

/* A union is as large and as aligned as the member that needs most. */
static union {
    _Alignas(DIGITS_F32_ARENA_ALIGN) unsigned char f32[DIGITS_F32_ARENA_SIZE];
    _Alignas(DIGITS_INT8_ARENA_ALIGN) unsigned char int8[DIGITS_INT8_ARENA_SIZE];
} arena;

/* Both were compiled with --io-in-arena, so the image and the answer need no memory of their own. */
typedef struct {
    const char *name;
    int (*run)(void *arena);
    size_t image, probabilities;
} Model;

static const Model models[] = {
    {"float", digits_f32_run, DIGITS_F32_INPUT_0_OFFSET, DIGITS_F32_OUTPUT_0_OFFSET},
    {"int8", digits_int8_run, DIGITS_INT8_INPUT_0_OFFSET, DIGITS_INT8_OUTPUT_0_OFFSET},
};

static float *in_arena(size_t offset) { return (float *)((unsigned char *)&arena + offset); }

static void draw(int drawing, float *image) {
    for (int n = 0; n < SIDE * SIDE; n++) image[n] = 0;
    for (int y = 0; y < BOX; y++) {
        for (int x = 0; x < BOX; x++) image[(y + MARGIN) * SIDE + x + MARGIN] = sheet[y][drawing][x] == '#';
    }
}

/* Returns whether the answer is right. */
static int recognise(const Model *model, int drawing) {
    draw(drawing, in_arena(model->image)); /* before every call, since a call overwrites its input */
    const board_time start = board_now();
    const int status = model->run(&arena);
    const unsigned long instructions = (unsigned long)board_instructions(start, board_now());
    if (status) {
        printf("%s: the model returned error %d\n", model->name, status);
        return 0;
    }

    const float *const probabilities = in_arena(model->probabilities);
    int best = 0;
    for (int digit = 1; digit < DIGITS_F32_OUTPUT_0_MAX_COUNT; digit++) {
        if (probabilities[digit] > probabilities[best]) best = digit;
    }
    printf("%-5s reads the %d as %d (%d%%) in %lu instructions\n", model->name, digits[drawing], best,
           (int)(100 * probabilities[best]), instructions);
    return best == digits[drawing];
}

int main(void) {
    int right = 1;
    printf("one arena of %lu bytes\n", (unsigned long)sizeof arena);
    for (int drawing = 0; drawing < DRAWINGS; drawing++) {
        for (size_t n = 0; n < sizeof models / sizeof *models; n++) right &= recognise(&models[n], drawing);
    }
    puts(right ? "PASS" : "FAIL");
    return !right;
}
