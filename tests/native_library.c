/* Runs the model MODEL on the tensors of standard input, and writes its outputs in the same form:
 * as int64, the dtype, the rank and the extents, and then the elements. */

#include <stdio.h>
#include <stdlib.h>

#define JOINED(a, b) a##_##b
#define OF(model, name) JOINED(model, name)
#define OWN(name) OF(MODEL, name)

static size_t bytes_of(const jitloom_tensor *x) {
    size_t count = (size_t[]){0, 4, 8, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1}[x->dtype];
    for (int axis = 0; axis < x->rank; axis++) count *= x->shape[axis];
    return count;
}

static void *next(size_t count) {
    void *bytes = malloc(count + 1);
    if (fread(bytes, 1, count, stdin) != count) abort();
    return bytes;
}

int main(void) {
    jitloom_tensor inputs[OWN(INPUTS)], outputs[OWN(OUTPUTS)];
    for (jitloom_tensor *x = inputs; x < inputs + OWN(INPUTS); x++) {
        const int64_t *head = next(16);
        *x = (jitloom_tensor){0, head[0], head[1], next(8 * head[1])};
        x->data = next(bytes_of(x));
    }
    OWN(model) *model;
    if (OWN(create)(&model, 0) || OWN(run)(model, inputs, outputs)) return fputs(OWN(message)(), stderr), 1;
    OWN(free)(model);
    for (jitloom_tensor *y = outputs; y < outputs + OWN(OUTPUTS); y++) {
        fwrite((int64_t[]){y->dtype, y->rank}, 8, 2, stdout);
        fwrite(y->shape, 8, y->rank, stdout);
        fwrite(y->data, 1, bytes_of(y), stdout);
    }
    OWN(free_outputs)(outputs);
    return 0;
}
