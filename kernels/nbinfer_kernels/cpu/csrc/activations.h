/* The gated activations: X(the operation's name, its value for the vectors `gate` and `up`).
 * A line here makes the kernel for each instruction set and exports it as nb_NAME. ops/rows.h has the helpers. */
#define EACH_ACTIVATION(X)                                                                                             \
    X(silu_mul, times_sigmoid(gate, gate) * up)                                                                        \
    /* (1 + tanh(z)) / 2 is sigmoid(2 z), and 2 z is 2 sqrt(2 / pi) (gate + 0.044715 gate^3). */                       \
    X(gelu_tanh_mul, times_sigmoid(gate, gate * (1.59576912f + 0.0713548163f * gate * gate)) * up)                     \
    X(sigmoid_mul, times_sigmoid(up, gate))                                                                            \
    X(clamped_swiglu, times_sigmoid(at_most(gate, 7), 1.702f * at_most(gate, 7)) * (within(up, 7) + 1.0f))             \
    /* end of the list */
