// Built once for each dtype. float16 is only stored as such, which every OpenCL device can do.
#if defined(FLOAT64)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
#else
typedef float real;
#endif
#if defined(FLOAT16)
#define stored half
#define LOAD(array, at) vload_half(at, array)
#define STORE(array, at, value) vstore_half(value, at, array)
#else
#define stored real
#define LOAD(array, at) array[at]
#define STORE(array, at, value) array[at] = (value)
#endif
#define INPUT global const stored *
#define OUTPUT global stored *

// With a step of 0, every word is the key.
kernel void write_words(global uint *words, uint key, uint step) {
    uint at = get_global_id(0);
    words[at] = key ^ at * step;
}

kernel void check_words(global const uint *words, uint key, uint step, global uint *differs) {
    uint at = get_global_id(0);
    if (words[at] != (key ^ at * step)) *differs = 1;
}

kernel void compare(global const float *actual, global const float *expected, global uint *differs) {
    uint at = get_global_id(0);
    if (!(actual[at] == expected[at])) *differs = 1;
}

// Each item makes 4 x 4 results, so that arithmetic and not memory sets the pace.
kernel void matmul(OUTPUT out, INPUT left, INPUT right, int terms) {
    int column = 4 * get_global_id(0), row = 4 * get_global_id(1), width = 4 * get_global_size(0);
    real sums[4][4] = {{0}};
    for (int k = 0; k < terms; k++)
        for (int i = 0; i < 4; i++)
            for (int j = 0; j < 4; j++)
                sums[i][j] += LOAD(left, (row + i) * terms + k) * LOAD(right, k * width + column + j);
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++) STORE(out, (row + i) * width + column + j, sums[i][j]);
}

// 3 x 3, without padding.
kernel void convolution(OUTPUT out, INPUT image, INPUT weights, int channels) {
    int x = get_global_id(0), y = get_global_id(1), filter = get_global_id(2), side = get_global_size(0);
    real sum = 0;
    for (int channel = 0; channel < channels; channel++)
        for (int tap = 0; tap < 9; tap++)
            sum += LOAD(image, (channel * (side + 2) + y + tap / 3) * (side + 2) + x + tap % 3)
                 * LOAD(weights, (filter * channels + channel) * 9 + tap);
    STORE(out, (filter * side + y) * side + x, sum);
}

kernel void layer_norm(OUTPUT out, INPUT rows, int width) {
    int start = get_global_id(0) * width;
    real sum = 0, squares = 0;
    for (int i = start; i < start + width; i++) {
        sum += LOAD(rows, i);
        squares += LOAD(rows, i) * LOAD(rows, i);
    }
    real mean = sum / width, scale = rsqrt(squares / width - mean * mean);
    for (int i = start; i < start + width; i++) STORE(out, i, (LOAD(rows, i) - mean) * scale);
}

kernel void attention(OUTPUT out, INPUT queries, INPUT keys, INPUT values, int width) {
    int feature = get_global_id(0), row = get_global_id(1), length = get_global_size(1);
    real total = 0, sum = 0;
    for (int other = 0; other < length; other++) {
        real score = 0;
        for (int i = 0; i < width; i++) score += LOAD(queries, row * width + i) * LOAD(keys, other * width + i);
        real weight = exp(score * rsqrt((real)width));
        total += weight;
        sum += weight * LOAD(values, other * width + feature);
    }
    STORE(out, row * width + feature, sum / total);
}
