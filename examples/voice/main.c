/* Prints when speech starts and ends in a stream of 16 kHz mono audio: a WAV file, or raw 16-bit little-endian PCM. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vad.h"

#define RATE 16000
#define CHUNK 512                               /* new samples in each call: 32 ms */
#define CONTEXT (VAD_INPUT_0_MAX_COUNT - CHUNK) /* the samples before them, which the model sees again */
#define STARTS_AT 0.5f
#define ENDS_BELOW 0.35f
#define PAUSE (8 * CHUNK) /* a shorter silence does not end speech */
#define ENDLESS UINT64_MAX

typedef struct {
    FILE *file;
    unsigned char ahead[12]; /* what was read to tell the format, if it turned out to be samples */
    size_t held, used;
    uint64_t left; /* bytes of samples */
} Audio;

static void fail(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

static uint32_t little_endian(const unsigned char *bytes, int count) {
    uint32_t value = 0;
    while (count--) value = value << 8 | bytes[count];
    return value;
}

static void read_header(FILE *file, unsigned char *bytes, size_t count) {
    if (fread(bytes, 1, count, file) != count) fail("the WAV file ends before its samples");
}

/* Reads up to the first sample without seeking, so that a pipe works too. */
static void open_audio(Audio *audio) {
    unsigned char head[8], format[26] = {0}, skipped;
    audio->held = fread(audio->ahead, 1, sizeof audio->ahead, audio->file);
    audio->left = ENDLESS;
    if (audio->held < 12 || memcmp(audio->ahead, "RIFF", 4) || memcmp(audio->ahead + 8, "WAVE", 4)) return;
    audio->held = 0;
    for (read_header(audio->file, head, 8); memcmp(head, "data", 4); read_header(audio->file, head, 8)) {
        const uint64_t size = little_endian(head + 4, 4);
        for (uint64_t n = 0; n < size + size % 2; n++) {
            read_header(audio->file, !memcmp(head, "fmt ", 4) && n < sizeof format ? format + n : &skipped, 1);
        }
    }
    const uint32_t tag = little_endian(format, 2), size = little_endian(head + 4, 4);
    const int is_pcm = (tag == 0xfffe ? little_endian(format + 24, 2) : tag) == 1;
    const uint32_t channels = little_endian(format + 2, 2), bits = little_endian(format + 14, 2);
    if (!is_pcm || channels != 1 || little_endian(format + 4, 4) != RATE || bits != 16) {
        fail("the WAV file must be 16-bit PCM with one channel at 16000 Hz");
    }
    if (size && size != UINT32_MAX) audio->left = size; /* a recorder that writes to a pipe cannot know the size */
}

static int next_byte(Audio *audio) {
    if (!audio->left) return EOF;
    audio->left--;
    return audio->used < audio->held ? audio->ahead[audio->used++] : getc(audio->file);
}

/* Returns how many samples there were. The rest of the chunk is silence. */
static int read_chunk(Audio *audio, float *samples) {
    int count = 0, low, high;
    memset(samples, 0, CHUNK * sizeof *samples);
    while (count < CHUNK && (low = next_byte(audio)) != EOF && (high = next_byte(audio)) != EOF) {
        samples[count++] = (float)(((high ^ 0x80) - 0x80) * 256 + low) / 32768.0f;
    }
    if (ferror(audio->file)) fail("cannot read the audio");
    return count;
}

static void announce(const char *event, uint64_t sample) {
    printf("%s %.3f\n", event, (double)sample / RATE);
    fflush(stdout);
}

int main(int argc, char **argv) {
    static unsigned char memory[VAD_ARENA_SIZE + VAD_ARENA_ALIGN];
    void *const arena = memory + (VAD_ARENA_ALIGN - (uintptr_t)memory % VAD_ARENA_ALIGN) % VAD_ARENA_ALIGN;
    float window[CONTEXT + CHUNK] = {0}, probability;
    uint64_t now = 0, last_heard = 0;
    int speaking = 0, count;
    vad_state state;
    Audio audio = {0};

    if (argc > 2) fail("give one file, or none to read standard input");
    if (!(audio.file = argc == 2 ? fopen(argv[1], "rb") : stdin)) fail("cannot open the file");
    open_audio(&audio);
    vad_reset(&state, 0);
    while ((count = read_chunk(&audio, window + CONTEXT)) > 0) {
        if (vad_run(arena, &state, window, &probability) != VAD_OK) fail("the model refused its input");
        memmove(window, window + CHUNK, CONTEXT * sizeof *window);
        if (!speaking && probability >= STARTS_AT) {
            speaking = 1;
            announce("start", now);
        }
        now += (uint64_t)count;
        if (probability >= ENDS_BELOW) last_heard = now;
        if (speaking && now - last_heard >= PAUSE) {
            speaking = 0;
            announce("end", last_heard);
        }
    }
    if (speaking) announce("end", last_heard);
    return 0;
}
