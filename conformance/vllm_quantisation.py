"""Importing this makes the newest vLLM multiply quantised matrices in plain torch."""

import plain
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16

plain.dequantise_in_each_product(
    fp8.Fp8LinearMethod, modelopt.ModelOptLinearMethod, compressed_tensors.CompressedTensorsLinearMethod
)
fp8.init_fp8_linear_kernel = modelopt.init_nvfp4_linear_kernel = modelopt.expose_input_quant_key = lambda *_, **__: None
compressed_tensors_wNa16.choose_mp_linear_kernel = lambda *_: lambda *_, **__: None
