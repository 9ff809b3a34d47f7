/* Greedy decoding with a language model whose key-value cache is its state. Tokens go in and out as numbers. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "lm.h"

#define MOST_AT_ONCE LM_INPUT_0_MAX_COUNT
#define VOCABULARY (LM_OUTPUT_0_MAX_COUNT / MOST_AT_ONCE)

static unsigned char memory[LM_ARENA_SIZE + LM_ARENA_ALIGN];
static lm_state state;
static float logits[LM_OUTPUT_0_MAX_COUNT];
static int64_t mask[LM_INPUT_1_MAX_COUNT], seen;

/* Adds tokens to the cache, and returns the likeliest one after them. */
static int64_t feed(const int64_t *tokens, int count) {
    void *const arena = memory + (LM_ARENA_ALIGN - (uintptr_t)memory % LM_ARENA_ALIGN) % LM_ARENA_ALIGN;
    const float *const last = logits + (size_t)(count - 1) * VOCABULARY;
    int64_t positions[MOST_AT_ONCE], best = 0;
    lm_dims dims = {.input_0 = {1, count}, .input_1 = {1, seen + count}, .input_2 = {1, count}};
    for (int n = 0; n < count; n++) positions[n] = seen + n;
    const int status = lm_run(arena, &dims, &state, tokens, mask, positions, logits);
    if (status != LM_OK) {
        const char *const reason = status == LM_ERROR_INDEX ? "an index is out of range" : "the text is too long";
        fprintf(stderr, "error %d after %ld tokens: %s\n", status, (long)seen, reason);
        exit(1);
    }
    seen += count;
    for (int token = 1; token < VOCABULARY; token++) {
        if (last[token] > last[best]) best = token;
    }
    return best;
}

static long number(const char *text) {
    char *end;
    errno = 0;
    const long value = strtol(text, &end, 10);
    if (errno || end == text || *end || value < 0) {
        fprintf(stderr, "'%s' is no whole number\n", text);
        exit(2);
    }
    return value;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s HOW_MANY TOKEN...\n", argv[0]);
        return 2;
    }
    const long wanted = number(argv[1]);
    int64_t next = 0;
    for (int n = 0; n < LM_INPUT_1_MAX_COUNT; n++) mask[n] = 1;
    lm_reset(&state, 0);
    for (int at = 2; at < argc;) {
        int64_t prompt[MOST_AT_ONCE];
        int count = 0;
        while (at < argc && count < MOST_AT_ONCE) prompt[count++] = number(argv[at++]);
        next = feed(prompt, count);
    }
    for (long n = 0; n < wanted; n++) {
        if (n) next = feed(&next, 1);
        printf("%ld\n", (long)next);
    }
    return 0;
}
