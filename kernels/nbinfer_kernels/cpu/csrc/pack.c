/* Repack a quantized weight into the panels that common.h describes. */
#include "common.h"

static uint32_t nibble_word(const uint8_t *codes, int shift) {
    uint64_t bytes;
    memcpy(&bytes, codes, sizeof bytes);
    bytes = bytes >> shift & 0x0f0f0f0f0f0f0f0f;
    return (uint32_t)(bytes | bytes >> 28);
}

void pack_panel(const void *untyped, int64_t panel, int worker) {
    const pack_job job = *(const pack_job *)untyped;
    const nb_weight weight = *job.weight;
    int64_t width = job.panel_outputs, groups = divide_up(weight.inputs, weight.group_size);
    int64_t first = panel * width, outputs = smaller(width, weight.outputs - first);
    uint8_t *out = (uint8_t *)weight.data + panel * panel_bytes(&weight, width);
    if (outputs < width) memset(out, 0, panel_bytes(&weight, width));

    for (int64_t group = 0, input = 0; group < groups; group++) {
        for (int64_t o = 0; o < outputs; o++) {
            memcpy(out + 2 * o, job.scales + (first + o) * groups + group, 2);
            memcpy(out + 2 * (width + o), job.zeros + (first + o) * groups + group, 2);
        }
        out += 4 * width;
        for (int64_t end = smaller(input + weight.group_size, weight.inputs); input < end; input += BLOCK) {
            for (int shift = 0; shift < weight.bits; shift += 4, out += width * BLOCK / 2) {
                for (int64_t o = 0; o < outputs; o++) {
                    const uint8_t *codes = job.codes + (first + o) * weight.inputs + input;
                    for (int step = 0; step < BLOCK / WORD_CODES; step++) {
                        uint32_t word = nibble_word(codes + step * WORD_CODES, shift);
                        memcpy(out + 4 * (step * width + o), &word, sizeof word);
                    }
                }
            }
        }
    }
}
