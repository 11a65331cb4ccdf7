"""Choosing and building a decoder. Each library is imported only if it is used."""

from importlib.util import find_spec

from weakshot.data_pipes.images.decoder_spec import Decoder, DecoderName, DecoderSpec


def installed(module: str) -> bool:
    """Whether a module could be imported, without paying for the import."""
    try:
        return find_spec(module) is not None
    except ImportError:  # Its parent package is missing.
        return False


def best_decoder() -> DecoderName:
    """Choose DALI if it is installed, and torchvision otherwise."""
    return "dali" if installed("nvidia.dali") else "torchvision"


def build_decoder(spec: DecoderSpec, batch_size: int, *, warps: bool) -> Decoder:
    """Build a decoder for batches of up to `batch_size`.

    `warps` says whether views may rotate or flip. Without it, that step is left out.
    """
    if spec.name == "dali":
        from weakshot.data_pipes.images.decode_dali import DaliDecoder

        return DaliDecoder(spec, batch_size, warps, renders=spec.device.type == "cuda")
    from weakshot.data_pipes.images.decode_torchvision import TorchvisionDecoder

    return TorchvisionDecoder(spec, warps)
