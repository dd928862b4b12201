/* driver WIDTH HEIGHT CONFIDENCE CAPACITY CHANNELS_LAST, then for each output: FILE TYPE SCALE ZERO_POINT */
#include <stdio.h>
#include <stdlib.h>

#include "m_decode.h"

int main(int argc, char **argv) {
    static float memory[M_OUTPUTS][1 << 19];
    static m_detection found[300];
    m_tensor outputs[M_OUTPUTS];
    if (argc != 6 + 4 * M_OUTPUTS) return 1;
    int width = atoi(argv[1]), height = atoi(argv[2]);
    for (int n = 0; n < M_OUTPUTS; n++) {
        char **arguments = argv + 6 + 4 * n;
        FILE *file = fopen(arguments[0], "rb");
        if (!file || !fread(memory[n], 1, sizeof memory[n], file)) return 1;
        fclose(file);
        outputs[n] = arguments[1][0] == 'f' ? m_floats(memory[n])
            : arguments[1][0] == 'e' ? m_halves((const uint16_t *)memory[n])
            : arguments[1][0] == 'b' ? m_int8s((const int8_t *)memory[n], (float)atof(arguments[2]), atoi(arguments[3]))
            : m_uint8s((const uint8_t *)memory[n], (float)atof(arguments[2]), atoi(arguments[3]));
        outputs[n].channels_last = atoi(argv[5]);
    }
    int count = m_decode(outputs, width, height, (float)atof(argv[3]), 0.45f, found, atoi(argv[4]));
    for (m_detection *box = found; box < found + count; box++) {
        int area = 0;
#ifdef WITH_MASKS
        for (int n = 0; n < width * height; n++) area += m_mask(outputs, box, width, height, n % width, n / width);
#endif
        printf("%f %f %f %f %f %d %d ", (double)box->left, (double)box->top, (double)box->right, (double)box->bottom,
               (double)box->score, box->label, area);
        for (const char *letter = m_name(box->label); *letter; letter++) printf("%02x", (unsigned char)*letter);
        puts("");
    }
    return 0;
}
