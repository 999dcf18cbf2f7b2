/* The gated activations: X(the operation's name, its value for a vector `gate`). The kernel multiplies that by `up`.
 * A line here makes the kernel for each instruction set and exports it as nb_NAME. ops/rows.h has the helpers. */
#define EACH_ACTIVATION(X)                                                                                             \
    X(silu_mul, times_sigmoid(gate, gate))                                                                             \
    /* (1 + tanh(z)) / 2 is sigmoid(2 z), and 2 z is 2 sqrt(2 / pi) (gate + 0.044715 gate^3). */                       \
    X(gelu_tanh_mul, times_sigmoid(gate, gate * (1.59576912f + 0.0713548163f * gate * gate)))                          \
    /* end of the list */
