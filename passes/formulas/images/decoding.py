"""ImageDecoder, which is refused with its reason."""

from onnx_strata.dialects.diagnostics import CompileError
from onnx_strata.passes.formulas.language import Tensor
from onnx_strata.passes.formulas.registry import lowers


@lowers("ImageDecoder", since=20)
def image_decoder(encoded: Tensor, *, pixel_format: str) -> Tensor:
    raise CompileError(
        "decoding images is not supported: it takes codec libraries and a heap, which the generated C does without",
        help=f"decode the image in the application, and make its {pixel_format} pixels an input of the model",
    )
