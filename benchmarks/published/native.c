/* Times the library model.so on inputs of the shape that its arguments give: token ids and a mask
 * if it takes two, and else an image. Prints when its first result came, and a run's median time. */

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

enum { MAX_RUNS = 4096 };

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int count, char **words) {
    const double duration = atof(words[1]);
    int64_t shape[8], size = 1;
    for (int n = 2; n < count; n++) size *= shape[n - 2] = atoi(words[n]);
    jitloom_tensor inputs[model_INPUTS], outputs[model_OUTPUTS];
    for (int n = 0; n < model_INPUTS; n++) {
        void *data = malloc(8 * size);
        for (int64_t at = 0; at < size; at++) {
            if (model_INPUTS == 1) ((float *)data)[at] = rand() * 4.0 / RAND_MAX - 2;
            else ((int64_t *)data)[at] = n ? 1 : 1000 + rand() % 19000;
        }
        inputs[n] = (jitloom_tensor){data, model_INPUTS == 1 ? JITLOOM_FLOAT32 : JITLOOM_INT64, count - 2, shape};
    }
    static double times[MAX_RUNS];
    double first = 0;
    int runs = 0;
    model_model *model;
    if (model_create(&model, 0)) return fputs(model_message(), stderr), 1;
    do {
        const double start = seconds();
        if (model_run(model, inputs, outputs)) return fputs(model_message(), stderr), 1;
        if (!first) first = seconds();
        model_free_outputs(outputs);
        times[runs++] = seconds() - start;
    } while (runs < MAX_RUNS && seconds() < first + duration);
    model_free(model);
    qsort(times, runs, sizeof *times, ascending);
    printf("%.6f %.6f\n", first, times[runs / 2]);
    return 0;
}
