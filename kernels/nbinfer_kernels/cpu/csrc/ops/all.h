/* The kernels, written once. Each file in simd/ includes this after defining what simd/types.h lists.
 *
 * Tiles come in several heights, but every output goes through the same operations in the same order in all of them.
 * That, and building without contraction of floating-point expressions, keeps a row independent of its batch. */
#include "vectors.h"

#include "cache.h"
#include "int8.h"
#include "product.h"

#include "quant_product.h"

#include "attention.h"
#include "float_linear.h"
#include "quant_linear.h"
#include "rows.h"
#include "recurrent.h"
#include "screen.h"
#include "block_linear.h"
#include "dequant_linear.h"

#define ACTIVATION_ENTRY(name, value) name,
#define KERNEL_TABLE(name)                                                                                             \
    {name, LANES, float_linear, exact_linear, int8_linear, dequant_linear, block_linear, round_row, embed_row,         \
     add_norm, rope, survey_columns, coarsen_panel, prepare_screening, set_bar, rescore, rank, store_tokens,           \
     quantize_page, attention, causal_conv, gated_delta_rule, EACH_ACTIVATION(ACTIVATION_ENTRY)}
