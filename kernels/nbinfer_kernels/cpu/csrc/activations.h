/* The gated activations: X(the operation's name, its value for a vector `gate`). The kernel multiplies that by `up`.
 * A line here makes the kernel for each instruction set and exports it as nb_NAME. ops/rows.h has the helpers. */
#define EACH_ACTIVATION(X)                                                                                             \
    X(silu_mul, times_sigmoid(gate, gate))                                                                             \
    /* end of the list */
