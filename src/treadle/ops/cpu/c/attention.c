// Attention within documents. A task is one head of one document. Its keys and values are copied into the cache, and a
// block of queries then meets only the keys that it can see. The backward pass computes the probabilities again.

#include "attention.h"

// The backward pass if there is a `grad_output`, else the forward pass. The first document is the longest.
// Returns 1 if there was not enough memory.
int attention(long threads, long documents, const long *starts, const long *lengths, long heads, long key_heads,
              long head_size, long causal, long window, float scale, const Value *q, const Value *k, const Value *v,
              Value *output, float *logsumexp, const Value *grad_output, Value *grad_q, Value *grad_k, Value *grad_v) {
    if (documents == 0) return 0;
    Attention a = {starts, lengths, heads, key_heads, head_size, causal, window, scale, q, k, v, output, logsumexp};
    long floats = task_floats(task_of(&a, 0));
    threads = MIN(threads, documents * heads);
    char *memory = malloc(threads * floats * sizeof(float) + 64);
    if (memory == NULL) return 1;
    float *aligned = (float *)round_up((long)memory, 64);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long number = 0; number < documents * heads; number++) {
        float *own = aligned + omp_get_thread_num() * floats;
        if (grad_output == NULL) {
            forward_task(&a, task_of(&a, number), own);
        } else {
            backward_task(&a, (Gradients){grad_output, grad_q, grad_k, grad_v}, task_of(&a, number), own);
        }
    }
    free(memory);
    return 0;
}
